"""vLLM's CPU build as a contender. It has its own Python, which runs `vllm_child.py` and times it there."""

import json
import os
import subprocess
import tempfile
from contextlib import suppress
from ctypes.util import find_library
from pathlib import Path

import click

from benchmarks.engines.local import Clock, Prompts

# In one process, which is its fastest on few cores. It reports to nobody and talks only over loopback.
SETTINGS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONPATH": "",
}


class Vllm:
    def __init__(self, program: Path, folder: Path, dtype: str, threads: int, clock: Clock) -> None:
        """`program` is `bin/vllm` in a virtual environment."""
        # vLLM's manual asks for these two libraries.
        preloads = [*map(str, program.parent.parent.glob("lib/libiomp5.so")), find_library("tcmalloc_minimal") or ""]
        environment = os.environ | SETTINGS | {"OMP_NUM_THREADS": str(threads), "LD_PRELOAD": ":".join(preloads)}
        child = Path(__file__).with_name("vllm_child.py")
        command = [program.with_name("python"), "-P", child, folder, dtype, clock.__name__]
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = subprocess.Popen(command, env=environment, text=True, bufsize=1, **pipes)

    def prefill(self, prompts: Prompts, shared_tokens: int = 0) -> float:
        return self._call("prefill", prompts)

    def decode(self, steps: int) -> float:
        return self._call("decode", steps)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._log.close()

    def _call(self, *request: object) -> float:
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin)
        if reply := self._process.stdout.readline():
            return float(reply)
        self._log.seek(0)
        raise click.ClickException(f"vLLM stopped:\n{self._log.read()[-3000:]}")
