"""Has llguidance check a grammar in another process, since a thread could not be stopped.

A schema of 2 KB can take it seconds. So all grammars of a request share an allowance of CPU time, which grows with
their size. An ordinary schema takes about a millisecond.
"""

import json
import select
import signal
import subprocess
import sys
from contextlib import suppress

from warmroute_host.open_files import file_limit, is_for_lack_of_files
from warmroute_proto.errors import OutOfFilesError
from warmroute_router.errands import Errand, current_errand, stop_if_abandoned

LEAST_SECONDS = 0.1
SECONDS_PER_BYTE = 1e-5
MOST_SECONDS = 2.0

_COMMAND = (sys.executable, "-P", "-m", "warmroute_router.chat.checker_main")
_KEPT_CHECKERS = 4
_POLL_MILLISECONDS = 10


class _Checker:
    def __init__(self) -> None:
        try:
            self._process = subprocess.Popen(
                _COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        except OSError as error:
            if is_for_lack_of_files(error):
                raise OutOfFilesError.at(file_limit()) from None
            raise

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def check(self, grammar: bytes, seconds: float) -> tuple[float, str]:
        """The time taken, and the fault."""
        questions, answers = self._process.stdin, self._process.stdout
        assert questions is not None
        assert answers is not None
        with suppress(BrokenPipeError):
            questions.writelines((b"%f %d\n" % (seconds, len(grammar)), grammar))
            questions.flush()
        poll = select.poll()
        poll.register(answers, select.POLLIN)
        while not poll.poll(_POLL_MILLISECONDS):
            stop_if_abandoned()
        if answer := answers.readline():
            taken_seconds, problem = json.loads(answer)
            return taken_seconds, problem
        status = self._process.wait()
        if status == -signal.SIGPROF:
            return seconds, _TOO_COSTLY
        if status in (-signal.SIGSEGV, -signal.SIGABRT):
            return seconds, "it is too complex for llguidance"
        raise ChildProcessError(f"the process that checks grammars ended with status {status}")

    def stop(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


_TOO_COSTLY = "it takes too long to compile; use fewer combinations of allOf, anyOf, oneOf and patterns"
_idle: list[_Checker] = []


def find_fault(grammar: str) -> str:
    """Why the grammar cannot be enforced, or "". Raises OutOfFilesError."""
    stop_if_abandoned()
    errand = current_errand.get() or Errand()
    data = grammar.encode()
    errand.checked_bytes += len(data)
    allowed_seconds = min(LEAST_SECONDS + SECONDS_PER_BYTE * errand.checked_bytes, MOST_SECONDS)
    left_seconds = allowed_seconds - errand.checked_seconds
    if left_seconds < 1e-3:
        return _TOO_COSTLY
    checker = _take_checker()
    is_kept = False
    try:
        seconds, problem = checker.check(data, left_seconds)
        is_kept = checker.is_alive and len(_idle) < _KEPT_CHECKERS
    finally:
        if is_kept:
            _idle.append(checker)
        else:
            checker.stop()
    errand.checked_seconds += seconds
    return problem


def _take_checker() -> _Checker:
    with suppress(IndexError):
        while not (checker := _idle.pop()).is_alive:
            checker.stop()
        return checker
    return _Checker()
