"""The code blocks of docs/agents.md, so that the tests run what a reader would paste."""

import re
import shlex

from tests.support.deploy_files import ROOT

URL = "http://127.0.0.1:8000"
"""Where the page's settings send the agents."""


def recipe_of(command):
    """The one block in which a line starts with the command."""
    blocks = re.findall(r"```sh\n(.*?)\n```", (ROOT / "docs" / "agents.md").read_text(), re.DOTALL)
    (block,) = [block for block in blocks if re.search(rf"^{command}\b", block, re.MULTILINE)]
    return block


def flags_of(command, *, without):
    """Those after the command's model, but for one that names the page's own machines or ports."""
    words = iter(shlex.split(recipe_of(command).replace("\\\n", ""))[3:])
    flags = []
    for word in words:
        if word == without:
            next(words)
        else:
            flags.append(word)
    return flags
