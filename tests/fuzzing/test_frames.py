"""Against `struct` for a frame's length, and the msgpack package for what it holds."""

import io
import struct

import msgpack
import msgspec

from tests.support.fuzzing import any_text, in_pieces, spoilt
from warmroute_proto.errors import EngineError, UpstreamError
from warmroute_proto.link import wire
from warmroute_proto.link.channel import Channel, LinkError
from warmroute_proto.link.jobs import Cancel, Count, Delta, Forward, Note, Relayed, Sampling, Stage, Submit, Update

MAX_FRAME_BYTES = 600
SPLINTERS = [b"\0", b"\0\0\0\0", b"\xff\xff\xff\xff", b"\x90", b"\xc0", b"\xc1", b"\xc4", b"\xd9", b"\xdd", b"\xcb"]


def any_command(rng):
    job = rng.randrange(2 ** rng.choice([4, 16, 63]))
    sampling = Sampling(rng.randrange(99), stop=(any_text(rng),), logit_bias=((1, 0.5),))
    forward = rng.choice([None, Forward("/", rng.randbytes(rng.randrange(300)))])
    submit = Submit(job, rng.randbytes(8), sampling, forward=forward)
    return rng.choice([Cancel(job), Note(job, Stage.ACCEPTED), submit, wire.Hello(any_text(rng))])


def any_news(rng):
    error = rng.choice([None, EngineError(any_text(rng)), UpstreamError("busy", 429)])
    deltas = (Delta(0, (rng.randrange(2**32),), any_text(rng)),)
    update = Update(rng.randrange(999), Count(16), deltas, error, relayed=Relayed(rng.randbytes(rng.randrange(300))))
    return rng.choice([update, wire.Refusal(any_text(rng)), wire.Change(b"{}", is_draining=True)])


def framed(messages):
    encoded = [wire.encode(message) for message in messages]
    frame = wire.frame(encoded, sum(map(len, encoded)))
    assert msgpack.unpackb(frame[4:]) == list(map(msgpack.unpackb, encoded))
    return frame


def read_by_libraries(data, decoder):
    """The messages up to the first fault, and whether there is one."""
    messages, file = [], io.BytesIO(data)
    while len(head := file.read(4)) == 4:
        (size,) = struct.unpack("<I", head)
        if 4 + size > MAX_FRAME_BYTES:
            return messages, True
        if len(frame := file.read(size)) < size:
            break
        try:
            messages += decoder.decode(frame)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return messages, True
    return messages, False


async def read_by_channel(pieces, decoder):
    channel, messages = Channel(decoder, max_frame_bytes=MAX_FRAME_BYTES, patience_seconds=60), []
    for piece in pieces:
        channel.data_received(piece)
    channel.close()
    try:
        await channel.pump(messages.extend)
    except LinkError:
        return messages, True
    return messages, False


async def test_frames(cases):
    for rng in cases:
        decoder, any_message = rng.choice([(wire.TO_WORKER, any_command), (wire.TO_ROUTER, any_news)])
        frames = [framed([any_message(rng) for _ in range(rng.randrange(3))]) for _ in range(rng.randrange(5))]
        data = spoilt(rng, b"".join(frames), SPLINTERS)
        ours = await read_by_channel(in_pieces(rng, data), decoder)
        assert repr(ours) == repr(read_by_libraries(data, decoder)), data
