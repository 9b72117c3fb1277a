import gzip
import json
import re

import pytest

from warmroute.lab.trace import TraceError, read_trace

ROWS = [
    {"timestamp": 1000, "input_length": 1100, "output_length": 5, "hash_ids": [1, 2, 3]},
    {"timestamp": 1000, "input_length": 1024, "output_length": 0, "hash_ids": [1, 4]},
    {"timestamp": 3000.0, "input_length": 1030, "output_length": 9, "hash_ids": [7, 2]},
]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read(tmp_path, content, **options):
    (path := tmp_path / "trace").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_trace(path, **options)


def test_equal_timestamps_spread_up_to_the_next_and_an_id_counts_only_after_the_same_prefix(tmp_path):
    requests = read(tmp_path, lines(ROWS)).schedule(speedup=2, seed=0)
    assert [request.arrival_seconds for request in requests] == [0, 0.5, 1]
    first, second, third = (next(r for r in requests if r.prompt_tokens == row["input_length"]) for row in ROWS)
    assert (first.prefixes[0], second.output_tokens, len(third.prefixes)) == (second.prefixes[0], 1, 3)
    assert len({*first.prefixes, *second.prefixes, *third.prefixes}) == 7


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(lines(ROWS).encode()),
        "\ufeff" + lines(ROWS),
        lines(ROWS).encode("utf-16"),
        lines(ROWS).replace("\n", "\r\n"),
        "\n" + lines(ROWS).replace("\n", "\n \n").rstrip(),
        lines({**row, "session": {"id": "x"}} for row in ROWS),
        lines(reversed(ROWS)),
    ],
    ids=["gzip", "bom", "utf-16", "crlf", "blank lines", "extra fields", "unsorted"],
)
def test_the_form_of_the_file_changes_nothing(tmp_path, content):
    assert read(tmp_path, content).schedule(1, 3) == read(tmp_path, lines(ROWS)).schedule(1, 3)


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("{oops", "malformed"),
        ("[1]", "Expected `object`"),
        ('{"timestamp": 0}', "missing required field `input_length`"),
        ({"input_length": 0}, "input_length"),
        ({"output_length": -1}, "output_length"),
        ({"timestamp": "soon"}, "timestamp"),
        ({"timestamp": "nan"}, "timestamp"),
        ({"hash_ids": [1, None, 3]}, "hash_ids[1]"),
        ({"hash_ids": [1]}, "1100 tokens need 3 hash_ids, not 1"),
    ],
)
def test_a_bad_row_is_named_by_line(tmp_path, row, problem):
    bad = row if isinstance(row, str) else json.dumps({**ROWS[0], **row})
    with pytest.raises(TraceError, match=f"trace, line 5: .*{re.escape(problem)}"):
        read(tmp_path, lines(ROWS) + "\n" + bad)


@pytest.mark.parametrize(
    ("content", "problem"), [("\n", "no requests"), (gzip.compress(b"{}", mtime=0)[:-5], "cannot read")]
)
def test_an_empty_or_cut_file_is_refused(tmp_path, content, problem):
    with pytest.raises(TraceError, match=problem):
        read(tmp_path, content)


def test_the_first_block_size_that_fits_is_taken(tmp_path):
    assert read(tmp_path, lines([{**ROWS[0], "input_length": 190}]), block_sizes=[512, 64]).block_tokens == 64
