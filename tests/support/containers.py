"""Runs containers' commands as local processes. Hosts become 127.0.0.1 and ports free ones; nothing else changes."""

import base64
import json
import os
import re
import socket
import subprocess
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.support.commands import WARMROUTE, Command
from tests.support.deploy_files import image_steps, image_variables
from tests.support.ports import free_port
from tests.support.waiting import block_until

HOST = "127.0.0.1"
_FIELDS = {"status.podIP": HOST, "metadata.name": "pod"}
_PATH = f"{Path(WARMROUTE).parent}{os.pathsep}{os.environ['PATH']}"


class Network(ExitStack):
    """`ports` maps those that containers share, such as Redis's. Each container has a worker's port of its own."""

    def __init__(self, hosts, ports):
        super().__init__()
        self._hosts = re.compile(rf"(?:^|(?<=[/@=]))(?:{'|'.join(map(re.escape, ['0.0.0.0', *hosts]))})(?=:\d|$)")
        self.ports = {6379: free_port(), 50051: free_port(), **ports}

    def start_service(self, service):
        """One of compose. Its health check is its only probe."""
        target = service.get("build", {}).get("target")
        container = _Container(self, target, None, service["command"], service.get("environment", {}))
        kind, *check = service["healthcheck"]["test"]
        assert kind == "CMD"
        container.probes = [{"exec": {"command": check}}]
        return container

    def start_container(self, spec, secret):
        """One of a pod."""
        env = {}
        for variable in spec["env"]:
            source = variable.get("valueFrom", {})
            if "fieldRef" in source:
                env[variable["name"]] = _FIELDS[source["fieldRef"]["fieldPath"]]
            elif not (reference := source.get("secretKeyRef")):
                env[variable["name"]] = re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], variable["value"])
            elif reference["key"] in secret["data"] or not reference["optional"]:
                assert reference["name"] == secret["metadata"]["name"]
                env[variable["name"]] = base64.b64decode(secret["data"][reference["key"]]).decode()
        target = spec["image"].partition(":")[0].partition("warmroute-")[2]
        container = _Container(self, target, spec.get("command"), spec["args"], env)
        container.probes = [spec[name] for name in ("startupProbe", "livenessProbe", "readinessProbe") if name in spec]
        return container

    def to_loopback(self, text, ports):
        text = self._hosts.sub(HOST, text)
        return re.sub(r"(?:^|(?<=[:=]))\d+(?=/|$)", lambda match: str(ports.get(int(match[0]), match[0])), text)


class _Container:
    def __init__(self, network, target, entrypoint, arguments, env):
        self._network, self._ports = network, {50100: free_port(), **network.ports}
        if target:
            entrypoint = entrypoint or json.loads(dict(image_steps(target))["ENTRYPOINT"])
            env = image_variables(target) | env
        self._env = {name: value if name == "WARMROUTE_NAME" else self._local(value) for name, value in env.items()}
        self._env["PATH"] = _PATH
        command = [self._local(word) for word in [*(entrypoint or ()), *arguments]]
        self.command = network.enter_context(Command(program=command, env=self._env))

    def pass_probes(self, probes=None):
        def all_pass():
            assert self.command.process.poll() is None, self.command.stdout + self.command.stderr
            return all(map(self.passes, probes or self.probes))

        block_until(all_pass, seconds=120, pause_seconds=0.2)

    def passes(self, probe):
        if "exec" in probe:
            command = [self._local(word) for word in probe["exec"]["command"]]
            return subprocess.run(command, env=os.environ | self._env, capture_output=True).returncode == 0
        kind = next(kind for kind in ("tcpSocket", "httpGet") if kind in probe)
        port = self._ports[probe[kind]["port"]]
        with suppress(OSError):
            if kind == "tcpSocket":
                socket.create_connection((HOST, port), 1).close()
            else:
                urllib.request.urlopen(f"http://{HOST}:{port}{probe[kind]['path']}", timeout=5).close()
            return True
        return False

    def _local(self, text):
        return self._network.to_loopback(text, self._ports)
