"""The process in which llguidance checks grammars. It ends when its standard input does.

A question is a line with the CPU seconds allowed and a size, and then a grammar of that size. An answer is a line of
JSON with the CPU seconds taken and the grammar's fault, if any. When the time is up, SIGPROF ends the process.
"""

import json
import signal
import sys
import time

from llguidance import LLMatcher

_PROBLEM_CHARACTERS = 300


def main() -> None:
    while question := sys.stdin.buffer.readline():
        seconds, size = question.split()
        grammar = sys.stdin.buffer.read(int(size)).decode()
        began_at = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, float(seconds))
        problem = LLMatcher.validate_grammar(grammar)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(
            json.dumps([time.process_time() - began_at, problem.partition("\n")[0][:_PROBLEM_CHARACTERS]]), flush=True
        )


if __name__ == "__main__":
    main()
