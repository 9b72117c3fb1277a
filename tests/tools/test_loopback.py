import ipaddress
import re

import psutil

from tests.support.commands import FREE_PORTS, WARMROUTE, Command
from tests.support.models import write_checkpoint
from warmroute import Client


def test_a_local_cluster_binds_and_calls_loopback_only(program, tmp_path):
    trace = tmp_path / "trace"
    strace = (program("strace"), "-f", "--seccomp-bpf", "-o", trace, "-e", "trace=bind,connect,sendto,sendmsg,sendmmsg")
    model = write_checkpoint(tmp_path / "model")
    with Command("serve", model, "--workers", 1, *FREE_PORTS, program=(*strace, WARMROUTE)) as serve:
        with Client(serve.grpc_address()) as client:
            assert client.generate("hello", max_tokens=2, ignore_eos=True).usage.completion_tokens == 2
        psutil.Process(serve.process.pid).children()[0].terminate()
        assert serve.wait() == 0

    calls = re.findall(r'(\w+)\(.*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace.read_text())
    assert {"bind", "connect"} <= {call for call, _ in calls}
    addresses = {(call, ipaddress.ip_address(text.removeprefix("::ffff:"))) for call, text in calls}
    assert {(call, str(address)) for call, address in addresses if not address.is_loopback} == set()
