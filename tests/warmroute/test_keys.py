"""API keys as the commands read them, from a key file and from WARMROUTE_API_KEY."""

import click
import pytest

from warmroute.cli import main

KEY_FILE = "# keys for search\nann=key-a\n\n# bob=revoked\nsearch/web=key-w\nkey-d\n"
KEYS = [("ann", "key-a"), ("web", "key-w"), ("default", "key-d")]


def read_keys(*arguments, command=("serve", "model")):
    context = main.commands[command[0]].make_context("", [*command[1:], *arguments])
    return [(key.tenant.name, key.secret) for key in context.params["api_keys"].keys]


@pytest.fixture
def from_file(tmp_path):
    def read(text, encoding="utf-8"):
        path = tmp_path / "keys"
        path.write_bytes(text.encode(encoding))
        return read_keys("--api-key", f"@{path}")

    return read


@pytest.fixture
def from_variable(monkeypatch):
    def read(text, **settings):
        monkeypatch.setenv("WARMROUTE_API_KEY", text)
        return read_keys(**settings)

    return read


@pytest.fixture(params=["from_file", "from_variable"])
def from_either(request):
    return request.getfixturevalue(request.param)


SPELLINGS = {
    "plain": KEY_FILE,
    "byte-order mark": "\ufeff" + KEY_FILE,
    "joined files": "\ufeffann=key-a\n\ufeff# bob=revoked\nsearch/web=key-w\nkey-d",
    "CRLF": KEY_FILE.replace("\n", "\r\n"),
    "CR": KEY_FILE.replace("\n", "\r"),
    "no last newline": KEY_FILE.rstrip(),
    "padded": KEY_FILE.replace("\n", " \t\n  "),
    "no-break spaces": KEY_FILE.replace("\n", "\xa0\n\xa0"),
    "no space in comments": KEY_FILE.replace("# ", "#"),
    "comments behind keys": "ann=key-a # für Ann\nsearch/web=key-w\t#bob=revoked @file\nkey-d #",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_comments_are_no_keys_however_the_text_was_saved(from_either, spelling):
    assert from_either(SPELLINGS[spelling]) == KEYS


def test_a_hash_sign_inside_a_word_is_part_of_the_key(from_either):
    assert from_either("ann=#a\nbob=b#b\nc#\n") == [("ann", "#a"), ("bob", "b#b"), ("default", "c#")]


@pytest.mark.parametrize("text", ["# bob=revoked", "#revoked\n\n  # none left\n", "\ufeff# revoked\r\n", "\ufeff"])
def test_a_text_of_only_comments_is_refused(from_either, text):
    with pytest.raises(click.BadParameter, match="has no key; a word that starts with #") as caught:
        from_either(text)
    assert "revoked" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "problem"),
    [("ann= #key-a", "nothing follows"), ('ann="key-a" # Ann', "without quotes"), ("\x1b[32m# keys", "printable")],
)
def test_a_bad_key_beside_a_comment_is_refused(from_either, text, problem):
    with pytest.raises(click.BadParameter, match=problem):
        from_either(text)


def test_a_variable_of_only_comments_is_named(from_variable):
    with pytest.raises(click.BadParameter) as caught:
        from_variable("# bob=revoked")
    assert "'WARMROUTE_API_KEY'): the variable has no key" in caught.value.format_message()


@pytest.mark.parametrize("text", ["", " \n"])
def test_a_blank_variable_counts_as_unset(from_variable, text):
    assert from_variable(text) == []


def test_the_variable_takes_several_keys_and_files_on_a_line(from_variable, tmp_path):
    path = tmp_path / "keys"
    path.write_text(KEY_FILE)
    assert from_variable(f"cy=1 @{path} di=2 # ed=3") == [("cy", "1"), *KEYS, ("di", "2")]


def test_a_caller_reads_the_variable_as_a_router_does(from_variable):
    assert from_variable(KEY_FILE, command=["status"]) == KEYS


def test_a_flag_has_no_comments_and_overrides_the_variable(monkeypatch):
    monkeypatch.setenv("WARMROUTE_API_KEY", "# none")
    assert read_keys("--api-key", "#a") == [("default", "#a")]


def test_a_line_of_a_file_is_one_key_and_never_another_file(from_file):
    assert from_file("@team=key-t\n@key\n") == [("@team", "key-t"), ("default", "@key")]
    with pytest.raises(click.BadParameter, match=r"line 3: .* without spaces"):
        from_file("# keys\n\nann=key-a revoked # a comment")


def test_a_file_in_utf_16_is_refused(from_file):
    with pytest.raises(click.BadParameter, match="as UTF-8 text"):
        from_file(KEY_FILE, "utf-16")


@pytest.mark.parametrize(
    "text", ["alice=k1,bob=k2", "alice=k1;bob=k2", "alice=k1, bob=k2", "alice=k1 ,bob=k2", "k1,search/bob=k2=="]
)
def test_a_list_with_commas_is_refused_and_not_taken_for_one_key(from_either, text):
    with pytest.raises(click.BadParameter, match="commas and semicolons do not separate keys") as caught:
        from_either(text)
    assert "k1" not in str(caught.value)


def test_a_comma_inside_a_key_is_still_part_of_it(from_either):
    assert from_either("ann=a,b;c==") == [("ann", "a,b;c==")]
