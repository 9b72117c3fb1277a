import sys

from tests.support.commands import Command
from tests.support.deploy_files import ROOT


def test_no_chat_fails_while_servers_come_and_go_by_file_and_by_dns(program, tmp_path):
    for name in ("dnsmasq", "ip"):
        program(name)
    alone = (program("unshare"), "--net", "--mount", "--map-root-user")
    with Command(tmp_path, program=(*alone, sys.executable, "-m", "tests.tools.changing_fleet"), cwd=ROOT) as run:
        assert run.wait() == 0, run.stderr
        assert "none failed" in run.stdout
        print(run.stdout)
