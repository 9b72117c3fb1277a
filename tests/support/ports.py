"""Ports that stay free between a test's choosing them and its using them."""

import os
import random
import socket
from contextlib import suppress
from itertools import cycle, islice


def _own_ports():
    """Below those that the system hands out and above Ray's. Parallel test processes share none."""
    number = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(20_000 + number, 32_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
    return random.SystemRandom().sample(ports, len(ports))


_PORTS = cycle(_own_ports())


def free_port():
    for port in islice(_PORTS, 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")
