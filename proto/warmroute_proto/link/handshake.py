"""How a router and a worker show each other that they have the cluster's secret, without sending it.

1. The router's first message carries a random challenge, and the worker's answer carries another.
2. The router sends its proof, and the worker's greeting holds its own.

A proof covers both challenges and the worker's address, so it can be neither replayed nor passed on to another
worker. Under TLS it also covers the worker's certificate, so nobody with another one from the same authority can stand
between the two.
"""

import hmac
import secrets
from dataclasses import dataclass, field
from typing import Literal

Role = Literal["router", "worker"]


def new_challenge() -> str:
    return secrets.token_hex(16)


@dataclass(frozen=True)
class Handshake:
    secret: str = field(repr=False)
    worker_address: str
    router_challenge: str
    worker_challenge: str
    certificate: bytes = b""
    """The worker's, in DER. Empty without TLS."""

    def proof(self, role: Role) -> bytes:
        message = "\n".join((role, self.worker_address, self.router_challenge, self.worker_challenge))
        return hmac.digest(self.secret.encode(errors="surrogateescape"), message.encode() + self.certificate, "sha256")

    def is_proved(self, role: Role, proof: bytes) -> bool:
        return hmac.compare_digest(self.proof(role), proof)
