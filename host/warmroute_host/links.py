"""Opens the link to a worker, as routers do, and workers that pull KV."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from warmroute_host.inner_links import connect_within
from warmroute_host.sockets import is_loopback, split_address
from warmroute_host.tls import describe_failure, link_context
from warmroute_index.members import Member
from warmroute_proto.errors import one_line
from warmroute_proto.link import wire
from warmroute_proto.link.channel import Channel, LinkError
from warmroute_proto.link.handshake import Handshake, Role, new_challenge

_GREETING_SECONDS = 5.0
_SILENT_SECONDS = 5


class RefusedError(LinkError):
    """The worker is there, and cannot be used."""


class OpenLink(NamedTuple):
    channel: Channel[wire.ToRouter]
    greeting: wire.Greeting
    member: Member


@asynccontextmanager
async def call_worker(address: str, secret: str, authorities: bytes, *, caller: Role) -> AsyncIterator[OpenLink]:
    """Over TLS, if there are `authorities` to trust. Raises LinkError."""
    loop = asyncio.get_running_loop()
    tls = link_context(authorities) if authorities else None
    channel = Channel(wire.TO_ROUTER, max_frame_bytes=wire.MAX_FRAME_BYTES, patience_seconds=_SILENT_SECONDS)
    try:
        try:
            async with asyncio.timeout(_GREETING_SECONDS):
                certificate = b""
                if tls or not connect_within(address, channel):
                    transport, _ = await loop.create_connection(lambda: channel, *split_address(address), ssl=tls)
                    certificate = _certificate_of(transport)
                greeting = await _await_greeting(channel, address, secret, certificate, caller)
        except ssl.SSLError as error:
            cause = describe_failure(error)
            raise LinkError(f"its TLS does not fit this {caller}'s --cluster-tls-ca ({cause})") from None
        except (OSError, ValueError) as error:
            raise LinkError(f"no greeting from a worker ({one_line(error)})") from None
        yield OpenLink(channel, greeting, read_member(greeting.member))
    finally:
        channel.close()


def read_member(record: bytes) -> Member:
    """Raises LinkError."""
    try:
        return Member.from_json(record)
    except ValueError as error:
        raise LinkError(f"its record cannot be read ({one_line(error)})") from None


def as_error(message: wire.ToRouter) -> LinkError:
    """For a message that was not expected."""
    if isinstance(message, wire.Refusal):
        return RefusedError(message.reason)
    return LinkError(f"it sent {type(message).__name__} out of turn")


def _certificate_of(transport: asyncio.BaseTransport) -> bytes:
    """The peer's, in DER. Empty without TLS."""
    session = transport.get_extra_info("ssl_object")
    return session.getpeercert(binary_form=True) if session else b""


async def _await_greeting(
    channel: Channel[wire.ToRouter], address: str, secret: str, certificate: bytes, caller: Role
) -> wire.Greeting:
    """A router uses a worker without the secret only on loopback: anyone who can write to Redis can list one.

    A worker takes no KV from such a peer at all, since it would pass that on as its own.
    """
    channel.send(wire.Hello(challenge := new_challenge() if secret else ""))
    answer = await channel.receive()
    theirs = answer.challenge if secret and isinstance(answer, wire.Hello) else ""
    handshake = Handshake(secret, address, challenge, theirs, certificate)
    if theirs:
        channel.send(wire.Proof(handshake.proof("router")))
        answer = await channel.receive()
    if not isinstance(answer, wire.Greeting):
        raise as_error(answer)
    may_lack_secret = caller == "router" and is_loopback(address)
    if (theirs or (secret and not may_lack_secret)) and not handshake.is_proved("worker", answer.proof):
        raise LinkError(f"it does not have this {caller}'s --cluster-secret")
    return answer
