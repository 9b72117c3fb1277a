"""The `warmroute` command as a real process."""

import os
import re
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.waiting import block_until

WARMROUTE = str(Path(sys.executable).with_name("warmroute"))
FREE_PORTS = ("--grpc-port", "0", "--http-port", "0")


class Command:
    """Marks its environment, so that every descendant can be found even after its parent has gone."""

    def __init__(self, *arguments, program=(WARMROUTE,), env=None, cwd=None):
        self._mark = uuid.uuid4().hex
        self._folder = tempfile.TemporaryDirectory()
        self._files = [Path(self._folder.name, name) for name in ("out", "err")]
        self._seen = set()
        with self._files[0].open("w") as out, self._files[1].open("w") as err:
            self.process = subprocess.Popen(
                [*program, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                cwd=cwd,
                env={**os.environ, **(env or {}), "TEST_COMMAND_MARK": self._mark},
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.family()
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        for process in self.family():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()
        self._folder.cleanup()

    @property
    def stdout(self):
        return self._files[0].read_text()

    @property
    def stderr(self):
        return self._files[1].read_text()

    def wait_for(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.stdout + self.stderr)
            assert match or not ended, f"the command ended:\n{self.stderr}"
            return match

        return block_until(found, seconds=150)

    def grpc_address(self):
        return self.wait_for(r"gRPC +(\S+)\n")[1]

    def wait(self):
        self.family()
        return self.process.wait(170)

    def family(self):
        """The live processes that the command has started, itself included."""
        with suppress(psutil.Error):  # Ray's processes overwrite their environment with a title.
            self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_COMMAND_MARK") == self._mark:
                    self._seen.add(process)
        return [process for process in self._seen if _is_alive(process)]


def _is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def run(*arguments, stdin="", env=None):
    command = [WARMROUTE, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, env={**os.environ, **(env or {})})
