"""Records what real vLLM answers when a bridge asks which model it runs, for the tests that CI runs.

VLLM=/path/to/bin/vllm python -m tests.real_vllm.record_models
"""

import asyncio
import json
import shutil
import tempfile
from contextlib import chdir, closing
from pathlib import Path

from tests.real_vllm.servers import KEY, Server, run_servers
from tests.support.smol import SMOL
from warmroute_index.members import ModelSource
from warmroute_servers import backend
from warmroute_servers.upstream import Upstream
from warmroute_servers.vllm.backend import VllmBackend
from warmroute_workers.bridge.models import SharedModel

RECORDING = Path(__file__).parents[1] / "workers/bridge/recordings/models.json"
BASE = "HuggingFaceTB/SmolLM2-135M"
"""What SMOL was fine-tuned from. It has the same vocabulary and shape."""


def variant(dtype, *, name=None, model=""):
    return Server(("--block-size", 32, "--dtype", dtype, *(("--served-model-name", name) if name else ())), model=model)


def copy_model(folder):
    return str(shutil.copytree(SMOL, folder))


async def record(url):
    """The last request to each route, and its answer."""
    calls = {}

    class Recorder(Upstream):
        async def ask(self, target, fields=None):
            answer = await super().ask(target, fields)
            if target in ("/version", "/v1/models", "/v1/completions"):
                calls[target] = {"request": fields, "answer": json.loads(answer)}
            return answer

    with closing(Recorder(backend.Server(url, api_key=KEY))) as upstream:
        vllm = VllmBackend(upstream)
        facts = await vllm.discover(0)
        model = SharedModel("", ModelSource(model=SMOL))
        _, marks = await vllm.probe(facts, model.vocabulary.tokenizer, model.scored_prompt)
        assert marks.logprobs
    return calls


def main():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        variants = {
            "float32": variant("float32"),
            "bfloat16 copy": variant("bfloat16", name="chat", model=copy_model("models/copy")),
            "float16": variant("float16"),
            "base": variant("float32", name=SMOL, model=BASE),
        }
        with run_servers(SMOL, variants.values()) as urls:
            calls = {name: asyncio.run(record(url)) for name, url in zip(variants, urls, strict=True)}
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in calls.items())
    RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
