"""Prints all that this checkout offers. At a release: python -m tests.release.record > tests/release/released.txt"""

from tests.release.declared import chart_lines, command_lines, proto_lines, python_lines
from tests.release.running import running_lines


def offered_lines():
    return {*python_lines(), *command_lines(), *proto_lines(), *chart_lines(), *running_lines()}


if __name__ == "__main__":
    print(*sorted(offered_lines()), sep="\n")
