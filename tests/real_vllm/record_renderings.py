"""Records the token ids that vLLM's own renderer gives the conversations of tests/support/renderings.py.

VLLM=/path/to/bin/vllm python -m tests.real_vllm.record_renderings
"""

import json
import lzma
import tempfile
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from tests.real_vllm.servers import run_renderer
from tests.support.chat import published_template
from tests.support.renderings import CHAT, FAMILIES, PATHS, RECORDING, SESSIONS, key_of, turns_of, write_family
from tests.support.smol import SMOL
from warmroute_host.checkpoint import Checkpoint
from warmroute_servers.token_routes import sample_text
from warmroute_servers.vllm.rendering import VLLM_ID_ROUTES

FLAGS = ("--served-model-name", "m", "--enable-auto-tool-choice", "--tool-call-parser", "hermes")


@contextmanager
def renderer_for(family):
    with tempfile.TemporaryDirectory() as folder:
        model = write_family(Path(folder), family)
        flags = [*FLAGS, *family.flags]
        if family.server_template:
            Path(folder, "other.jinja").write_text(published_template(family.server_template))
            flags += ["--chat-template", f"{folder}/other.jinja"]
        with run_renderer(model, flags) as url:
            yield url


def ask(url, fields):
    request = urllib.request.Request(url, json.dumps(fields).encode(), {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request) as reply:
            answer = json.load(reply)
    except urllib.error.HTTPError as error:
        if error.code not in (400, 500):  # A template may refuse a chat, or trip over it.
            raise
        return None
    return answer.get("token_ids") or answer["tokens"]


def record(url, sessions=SESSIONS):
    """/tokenize also gets each chat as a router would put it, and the text with which a mirror tests it."""
    sample = {"model": "m", "prompt": sample_text(Checkpoint.open(SMOL).load_tokenizer()), "add_special_tokens": False}
    ids = {f"/tokenize {key_of(sample)}": ask(f"{url}/tokenize", sample)}
    for path in PATHS:
        for fields in (fields for number in range(sessions) for fields in turns_of(path, number)):
            body = {"model": "m", "max_tokens": 1, **fields}
            ids[f"{path} {key_of(body)}"] = ask(f"{url}{path}/render", body)
            if path == CHAT:
                question = json.loads(VLLM_ID_ROUTES[CHAT][1].write(json.dumps(body).encode(), (), "").body)
                ids[f"/tokenize {key_of(question)}"] = ask(f"{url}/tokenize", question)
    return ids


def main():
    families = {}
    for name, family in FAMILIES.items():
        with renderer_for(family) as url:
            families[name] = record(url)
            with urllib.request.urlopen(f"{url}/version") as reply:
                version = json.load(reply)["version"]
        print(f"{name}: vLLM refused {list(families[name].values()).count(None)} of {len(families[name])}", flush=True)
    recording = json.dumps({"vllm": version, "families": families}, separators=(",", ":"))
    RECORDING.write_bytes(lzma.compress(recording.encode()))


if __name__ == "__main__":
    main()
