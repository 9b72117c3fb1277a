"""The ways in which the stand-in can be made to fail while its health check passes. vLLM has no such setting."""

import asyncio

import msgspec


class Ailment(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The body of `POST /stand_in/ailment`. The empty one is a cure."""

    status: int = 0
    """With which all new work is refused."""
    swallows: bool = False
    """New work is never answered, even after a cure. What runs goes on."""
    is_frozen: bool = False
    """The engine takes no step."""
    is_asleep: bool = False
    """The same, and the metrics say so."""
    slowdown: float = 1.0
    metrics_seconds: float = 0.0


class Condition:
    def __init__(self) -> None:
        self.ailment = Ailment()
        self.attempts = 0
        """Requests for work, whatever became of them."""
        self.may_step = asyncio.Event()
        self.may_step.set()

    def change(self, ailment: Ailment) -> None:
        self.ailment = ailment
        if ailment.is_frozen or ailment.is_asleep:
            self.may_step.clear()
        else:
            self.may_step.set()
