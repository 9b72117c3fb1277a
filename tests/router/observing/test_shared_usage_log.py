"""One usage log, written by several processes."""

import json
import subprocess
import sys

WRITER = """
import json, resource, sys
from warmroute_router.observing.usage_file import UsageFile

path, letter, size, count, file_bytes = *sys.argv[1:3], *map(int, sys.argv[3:])
resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))
file = UsageFile(path)
print(file=sys.stderr, flush=True)
sys.stdin.read()
for _ in range(count):
    with file.turn():
        file.append(json.dumps(letter * size).encode() + b"\\n")
"""


def start_writer(path, letter, *, size, count, file_bytes=2**20, stdout=None):
    """It writes once its standard input closes."""
    command = [sys.executable, "-B", "-c", WRITER, *map(str, (path, letter, size, count, file_bytes))]
    writer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=stdout, stderr=subprocess.PIPE)
    writer.stderr.readline()
    return writer


def test_long_lines_stay_whole_in_a_pipe():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as pipe:
        writers = [start_writer("-", letter, size=200_000, count=20, stdout=pipe.stdin) for letter in "ab"]
        for process in (*writers, pipe):
            process.stdin.close()
        letters = sorted("".join(set(json.loads(line))) for line in pipe.stdout)
    assert letters == ["a"] * 20 + ["b"] * 20
    assert [writer.wait() for writer in writers] == [0, 0]


def test_a_line_that_a_full_disk_cuts_short_does_not_spoil_another_process_s(tmp_path):
    log = tmp_path / "usage"
    _, errors = start_writer(log, "a", size=60, count=2, file_bytes=100).communicate()
    assert b"File too large" in errors
    start_writer(log, "b", size=60, count=1).communicate()
    assert [json.loads(line) for line in log.read_text().splitlines()] == ["a" * 60, "b" * 60]


def test_a_line_that_a_crash_has_left_unfinished_does_not_spoil_the_next(tmp_path):
    log = tmp_path / "usage"
    writer = start_writer(log, "b", size=2, count=2)
    log.write_text('"a"\n"a')
    writer.communicate()
    assert log.read_text().splitlines() == ['"a"', '"a', '"bb"', '"bb"']
