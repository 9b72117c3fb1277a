"""A connection to whichever Redis the Sentinels name as the primary.

They are asked every second, and not only after a fault: a primary that they have replaced may take writes for a long
while. If none answers, the last primary stays in use.
"""

import asyncio
import logging
from typing import Any, NamedTuple, NoReturn, Self
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from redis.exceptions import AuthenticationError, RedisError

from warmroute_index.pipe import CALL_SECONDS, Command, Pipe, RefusedError

logger = logging.getLogger(__name__)

SENTINEL_FORM = "redis+sentinel://HOST:PORT,HOST:PORT/NAME"

_SCHEMES = {"redis+sentinel": "redis", "rediss+sentinel": "rediss"}
_DEFAULT_PORT = 26379
_POLL_SECONDS = 1.0
_ANSWER_SECONDS = 1.0


def is_sentinel_url(url: str) -> bool:
    return "sentinel" in url.partition(":")[0].lower()


class _SentinelUrl(NamedTuple):
    """The parts of `redis[s]+sentinel://[USER:PASSWORD@]HOST[:PORT],.../NAME[/DATABASE][?OPTIONS]`."""

    scheme: str
    primary_login: str
    sentinel_login: str
    addresses: list[str]
    name: str
    database: str
    options: str
    """Those of redis-py, for the primary and the Sentinels alike."""

    @classmethod
    def parse(cls, url: str) -> Self:
        """Raises ValueError."""
        parts = urlsplit(url)
        if parts.scheme not in _SCHEMES:
            raise ValueError(f"its scheme is not {' or '.join(_SCHEMES)}")
        login, _, hosts = parts.netloc.rpartition("@")
        addresses = [_with_port(host.strip()) for host in hosts.split(",")]
        name, _, database = parts.path.strip("/").partition("/")
        if not name:
            raise ValueError("it lacks the name under which the Sentinels monitor Redis")
        options = dict(parse_qsl(parts.query.replace("+", "%2B")))  # In a password, a plus is no space.
        database = options.pop("db", database) or "0"
        if not database.isdecimal():
            raise ValueError("what follows the name is not a database's number")
        user = quote(options.pop("sentinel_username", ""), safe="")
        password = quote(options.pop("sentinel_password", ""), safe="")
        scheme = _SCHEMES[parts.scheme]
        return cls(scheme, login, f"{user}:{password}", addresses, unquote(name), database, urlencode(options))

    def of_sentinel(self, address: str) -> str:
        return f"{self.scheme}://{self.sentinel_login}@{address}?{self.options}"

    def of_primary(self, address: str) -> str:
        return f"{self.scheme}://{self.primary_login}@{address}/{self.database}?{self.options}"


class SentinelPipe:
    """It is used like a `Pipe`."""

    def __init__(self, url: str) -> None:
        """Opens nothing yet. Raises TypeError, ValueError and RedisError for a bad URL."""
        self._url = _SentinelUrl.parse(url)
        self._sentinels = {address: Pipe(self._url.of_sentinel(address)) for address in self._url.addresses}
        """In the order in which they are asked."""
        self._primary: Pipe | None = None
        self._primary_address = ""
        self._starting = asyncio.Lock()
        self._following: asyncio.Task[NoReturn] | None = None

    async def call(self, command: Command, seconds: float = CALL_SECONDS) -> Any:
        """As `Pipe.call`. The first call also waits for the Sentinels."""
        if self._primary is None:
            await self._start()
        assert self._primary is not None
        return await self._primary.call(command, seconds)

    async def close(self) -> None:
        if self._following:
            self._following.cancel()
            await asyncio.wait([self._following])
        for pipe in (self._primary, *self._sentinels.values()):
            if pipe:
                await pipe.close()

    async def _start(self) -> None:
        async with self._starting:
            if self._primary is None:
                await self._use(await self._find_primary())
                self._following = asyncio.create_task(self._follow_forever())

    async def _follow_forever(self) -> NoReturn:
        is_lost = False
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                address = await self._find_primary()
                if address != self._primary_address:
                    logger.warning("Redis's primary has moved from %s to %s", self._primary_address, address)
                    await self._use(address)
                is_lost = False
            except Exception as error:
                if not is_lost:
                    is_unexpected = not isinstance(error, ConnectionError)
                    logger.warning("keeping Redis at %s: %s", self._primary_address, error, exc_info=is_unexpected)
                is_lost = True

    async def _use(self, address: str) -> None:
        former = self._primary
        self._primary = Pipe(self._url.of_primary(address))
        self._primary_address = address
        if former:
            await former.close()

    async def _find_primary(self) -> str:
        """Its address, from the first Sentinel that knows one. Raises ConnectionError."""
        problems = []
        for address, sentinel in list(self._sentinels.items()):
            try:
                return await self._ask(sentinel)
            except (RefusedError, RedisError, OSError, UnicodeError) as error:
                problems.append(f"{address}: {_describe(error)}")
                self._sentinels[address] = self._sentinels.pop(address)
        raise ConnectionError(f"no Sentinel names the primary ({'; '.join(problems)})")

    async def _ask(self, sentinel: Pipe) -> str:
        answer = await sentinel.call(("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._url.name), _ANSWER_SECONDS)
        if not answer:
            raise ConnectionError(f"it monitors no Redis named {self._url.name!r}")
        host, port = map(bytes.decode, answer)
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _with_port(address: str) -> str:
    """Raises ValueError."""
    parts = urlsplit(f"//{address}")
    if not parts.hostname:
        raise ValueError("a Sentinel's host is missing")
    return address if parts.port else f"{address.removesuffix(':')}:{_DEFAULT_PORT}"


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"no answer in {_ANSWER_SECONDS:g} s"
    if isinstance(error, AuthenticationError) or str(error).startswith("NOAUTH"):
        return f"check ?sentinel_password= in the URL: {error}"
    if str(error).startswith("ERR unknown command"):
        return "it is no Sentinel"
    return str(error)
