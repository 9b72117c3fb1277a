"""The flags of `serve`: where their values come from, and where its help lists them."""

import re

import click
import pytest
from click.testing import CliRunner

from warmroute.cli import main


@pytest.mark.parametrize(
    ("name", "default", "from_variable", "from_flag"),
    [
        ("tls_cert", "", "a.pem", "b.pem"),
        ("tls_key", "", "a.key", "b.key"),
        ("max_waiting", 8192, 7, 8),
        ("drain_seconds", 120, 0.5, 0),
        ("log_format", "plain", "json", "plain"),
    ],
)
def test_a_flag_overrides_its_variable_which_overrides_the_default(
    name, default, from_variable, from_flag, monkeypatch
):
    def value(*arguments):
        return main.commands["serve"].make_context("", ["model", *arguments]).params[name]

    assert value() == default
    monkeypatch.setenv(f"WARMROUTE_{name.upper()}", str(from_variable))
    assert value() == from_variable
    assert value("--" + name.replace("_", "-"), str(from_flag)) == from_flag


def test_the_help_lists_each_flag_once_under_its_heading():
    shown = CliRunner().invoke(main, ["serve", "--help"]).output
    sections = re.findall(r"^(\w[\w ]*):\n((?:  .*\n)+)", shown, re.MULTILINE)
    listed = {heading: re.findall(r"^  (?:-h, )?(--[\w-]+)", rows, re.MULTILINE) for heading, rows in sections}

    flags = [parameter.opts[0] for parameter in main.commands["serve"].params[1:]]
    assert [name for names in listed.values() for name in names] == [*flags, "--help"]
    assert list(listed) == ["Router", "Workers", "Outside servers", "Cluster", "Process"]
    assert {"--tls-cert", "--tls-key", "--max-waiting"} <= set(listed["Router"])
    assert listed["Process"] == ["--log-format", "--drain-seconds", "--help"]


def origins_in(variable, monkeypatch):
    monkeypatch.setenv("WARMROUTE_ALLOWED_ORIGIN", variable)
    return main.commands["serve"].make_context("", ["model"]).params["allowed_origins"]


@pytest.mark.parametrize(
    "variable",
    [
        "https://chat.example.com http://[::1]:3000",
        "\ufeffHTTPS://Chat.Example.com:443/, http://[::1]:3000/\r\n",
        '["https://chat.example.com", "http://[::1]:3000"]',
    ],
)
def test_origins_are_read_as_a_browser_would_send_them(variable, monkeypatch):
    assert origins_in(variable, monkeypatch) == ("https://chat.example.com", "http://[::1]:3000")


@pytest.mark.parametrize(
    "variable", ["localhost:3000", "example.com", "https://*.example.com", "http://a/b", "http://a:x"]
)
def test_what_no_browser_would_send_is_no_origin(variable, monkeypatch):
    with pytest.raises(click.BadParameter, match="write an origin as"):
        origins_in(variable, monkeypatch)


CLEAN = {
    "REDIS": "redis://:word@127.0.0.1:1/2",
    "CLUSTER_SECRET": "two words",
    "CLUSTER": "Name",
    "HOST": "127.0.0.1",
    "USAGE_LOG": "-",
    "DRAIN_SECONDS": "5",
    "SERVER": "http://127.0.0.1:1",
    "VLLM_API_KEY": "key",
}
WORDS = {"LOG_FORMAT": "json", "POLICY": "round-robin", "DTYPE": "bf16", "DEVICE": "cpu", "DRAFT_CACHE": "drop"}


def settings_from(variables, monkeypatch, *arguments):
    with monkeypatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(f"WARMROUTE_{name}", value)
        return main.commands["serve"].make_context("", [*arguments] or ["model"]).params


@pytest.mark.parametrize("form", ["{}\n", "{}\r\n", " {} ", "\ufeff{}\t", "{}\xa0"])
def test_blanks_around_a_setting_and_the_case_of_a_choice_mean_nothing(form, monkeypatch):
    expected = settings_from(CLEAN | WORDS, monkeypatch)
    assert (expected["cluster_secret"], expected["cluster"], expected["dtype"]) == ("two words", "Name", "bfloat16")
    untidy = CLEAN | {name: word.upper() for name, word in WORDS.items()}
    untidy = {name: form.format(value) for name, value in untidy.items()}
    assert settings_from(untidy, monkeypatch) == expected
    flags = [f"--{name.lower().replace('_', '-')}={value}" for name, value in untidy.items()]
    assert settings_from({}, monkeypatch, form.format("model"), *flags) == expected


def test_every_blank_variable_counts_as_unset(monkeypatch):
    names = [flag.envvar.removeprefix("WARMROUTE_") for flag in main.commands["serve"].params[1:]]
    assert settings_from(dict.fromkeys(names, " \n"), monkeypatch) == settings_from({}, monkeypatch)
