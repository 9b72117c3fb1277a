import subprocess
import sys

PROGRAM = """
import logging
from warmroute_host import logs

logs.MAX_WAITING_BYTES = 10_000
logs.configure_logs("plain")
for _ in range(5000):
    logging.warning("chatter " * 10)
logging.error("grave")
print(flush=True)
input()
"""


def test_an_unread_log_keeps_its_errors_and_counts_the_lines_that_it_drops():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", PROGRAM], text=True, **pipes) as process:
        process.stdout.readline()
        lines = process.communicate("\n")[1].splitlines()
    dropped = sum(int(line.split()[2]) for line in lines if "were dropped" in line)
    assert 0 < dropped == 5000 - sum("chatter" in line for line in lines)
    assert lines[-1].endswith("grave")
