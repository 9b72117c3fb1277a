"""A caller sends one request at a time, over a connection of its own, as an agent does."""

import time
from http import HTTPStatus

import aiohttp
import msgspec
from rig import KEY

from costs.agent_bodies import Json
from costs.apis import Api
from costs.replies import CheckError, Counts, Stream, read_counts

_TIMEOUT = aiohttp.ClientTimeout(total=120)


class Caller:
    def __init__(self, url: str) -> None:
        self._url = url
        self._session = aiohttp.ClientSession(
            headers={"Content-Type": "application/json", "x-api-key": KEY}, timeout=_TIMEOUT
        )

    async def get(self, path: str) -> Json:
        async with self._session.get(self._url + path) as response:
            await _check_status(response)
            return msgspec.json.decode(await response.read(), type=Json)

    async def post(self, api: Api, body: bytes) -> Counts:
        async with self._session.post(self._url + api.target, data=body) as response:
            await _check_status(response)
            return read_counts(msgspec.json.decode(await response.read())["usage"])

    async def stream(self, stream: Stream, body: bytes) -> Stream:
        """Fills `stream`, which others may watch meanwhile."""
        stream.sent_at = time.perf_counter()
        async with self._session.post(self._url + stream.api.target, data=body) as response:
            await _check_status(response)
            async for piece in response.content.iter_any():
                stream.pieces.append((time.perf_counter(), piece))
        return stream

    async def close(self) -> None:
        await self._session.close()


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != HTTPStatus.OK:
        raise CheckError(f"{response.url} answered {response.status}: {(await response.text())[:300]}")
