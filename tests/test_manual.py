"""The manual against what it points to and what it describes."""

import re

import pytest

from tests.support.deploy_files import DEPLOY, ROOT
from warmroute.cli import main
from warmroute_proto.v1 import router_pb2

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
WORD_LIMIT = 20_000


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def flags_of(*commands):
    return {name for c in commands for flag in main.commands[c].params for name in flag.opts if name.startswith("--")}


def test_the_manual_stays_short():
    """To make room, cut a topic that no user needs, not the words that hold a sentence together."""
    assert sum(len(page.read_text().split()) for page in PAGES) < WORD_LIMIT


def test_a_chat_is_followed_there_and_back_in_at_most_ten_files():
    walk = prose_of(DOCS / "contributing.md").split("## One chat, there and back")[1].split("\n## ")[0]
    assert 0 < len(set(re.findall(r"\]\(([^)]+\.py)\)", walk))) <= 10


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


@pytest.mark.parametrize(
    ("page", "commands"), [("commands.md", ["serve", "router", "worker"]), ("measuring.md", ["simulate", "bench"])]
)
def test_the_tables_of_flags_have_those_of_the_commands(page, commands):
    first_cells = " ".join(re.findall(r"^\| (`--[^|]+)", prose_of(DOCS / page), re.MULTILINE))
    assert set(re.findall(r"--[\w-]+", first_cells)) == flags_of(*commands)


def test_every_variable_in_the_manual_and_the_deployments_sets_a_flag():
    texts = [path.read_text() for path in (*PAGES, *DEPLOY.rglob("*")) if path.is_file()]
    variables = {flag.envvar for command in main.commands.values() for flag in command.params}
    assert {name for text in texts for name in re.findall(r"WARMROUTE_[A-Z_]+", text)} <= variables


def test_the_api_page_names_every_call_and_option():
    named = set(re.findall(r"`(\w+)`", prose_of(DOCS / "api.md")))
    fields = (*router_pb2.Sampling.DESCRIPTOR.fields, *router_pb2.GenerateRequest.DESCRIPTOR.fields)
    calls = router_pb2.DESCRIPTOR.services_by_name["Router"].methods
    assert {item.name for item in (*fields, *calls)} - named == {"sampling"}
