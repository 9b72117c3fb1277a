"""The stand-in as a program, seen the way another router would see it."""

import json
import sys
import urllib.request

import msgspec
import pytest
import zmq

from tests.support.cluster import prompt
from tests.support.commands import Command


def test_the_stand_in_counts_hits_and_replays_its_events(toy_model):
    arguments = (toy_model, "--block-size", 32, "--kv-cache-tokens", 128, "--step-seconds", 0)
    with Command(*arguments, program=(sys.executable, "-m", "warmroute.lab.stand_in")) as server:
        url = server.wait_for(r"at (http\S+)\n")[1]

        def call(path, **fields):
            with urllib.request.urlopen(url + path, json.dumps(fields).encode() if fields else None) as reply:
                return json.load(reply)

        usages = [
            call("/v1/completions", prompt=prompt(label, 100), max_tokens=1, cache_salt="s")["usage"]
            for label in (0, 0, 1, 0)
        ]
        with pytest.raises(urllib.error.HTTPError, match="404"):
            call("/v1/completions", prompt="hi", model="another")
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.connect(call("/kv_event_sources")["0"]["replay_endpoint"])
            socket.send_multipart([b"", bytes(8)])
            replies = list(iter(socket.recv_multipart, [b"", b"", b"\xff" * 8, b""]))

    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 96, 0, 0]
    (first,), second, _ = [msgspec.msgpack.decode(frames[-1])[1] for frames in replies]
    assert (first["token_ids"], first["extra_keys"]) == (prompt(0, 96), [["s"], None, None])
    assert [event["block_hashes"][0] for event in second[:3]] == first["block_hashes"][::-1]
    assert [event["type"] for event in second] == ["BlockRemoved"] * 3 + ["BlockStored"]
