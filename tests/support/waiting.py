import asyncio
import inspect
import time


async def until(condition, seconds=20):
    """Wait for a plain or async condition, and return its first true value."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, f"still false after {seconds} s: {inspect.getsource(condition).strip()}"
        await asyncio.sleep(0.005)


def block_until(condition, seconds=20, pause_seconds=0.01):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {inspect.getsource(condition).strip()}"
        time.sleep(pause_seconds)
    return value
