"""The flags of `serve`: where their values come from, and where its help lists them."""

import re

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
    assert list(listed) == ["Router", "Workers", "vLLM", "Cluster", "Process"]
    assert {"--tls-cert", "--tls-key", "--max-waiting"} <= set(listed["Router"])
    assert listed["Process"] == ["--log-format", "--drain-seconds", "--help"]
