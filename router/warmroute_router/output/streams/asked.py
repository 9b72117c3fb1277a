"""The settings of a forwarded request that bear on carrying its reply on, under the names of all three APIs."""

from typing import Any

from msgspec import Struct

_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")


class _Format(Struct):
    type: str = "text"


class _Formatted(Struct):
    format: _Format | None = None


class Asked(Struct):
    temperature: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    response_format: _Format | None = None
    text: _Formatted | None = None
    output_config: _Formatted | None = None
    structured_outputs: Any = None
    tool_choice: str | dict[str, Any] | None = None
    echo: bool | None = None
    include_reasoning: bool | None = None
    include: list[str] | None = None
    logprobs: bool | None = None
    stop: Any = None
    stop_sequences: Any = None
    include_stop_str_in_output: bool | None = None
    bad_words: Any = None
    repetition_detection: Any = None
    thinking_token_budget: int | None = None
    vllm_xargs: Any = None
    thinking: dict[str, Any] | None = None
    min_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    max_tokens: int | None = None

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0

    @property
    def limits(self) -> dict[str, int]:
        """On the output's tokens, by field. The first one rules."""
        return {name: limit for name in _LIMITS if (limit := getattr(self, name))}

    def find_bar(self) -> str | None:
        """What another server would start afresh, or would not show as the first did."""
        formats = (self.response_format, *(part and part.format for part in (self.text, self.output_config)))
        choice = self.tool_choice.get("type") if isinstance(self.tool_choice, dict) else self.tool_choice
        bars = {
            "a seed": self.seed is not None and not self.is_greedy,
            "penalties": self.presence_penalty or self.frequency_penalty,
            "enforced output": self.structured_outputs or any(each and each.type != "text" for each in formats),
            "a forced tool call": choice not in (None, "auto", "none"),
            "echo": self.echo,
            "include_stop_str_in_output": self.include_stop_str_in_output and self.stop,
            "bad_words": self.bad_words,
            "repetition_detection": self.repetition_detection,
            "thinking_token_budget": self.thinking_token_budget is not None,
            "vllm_xargs": self.vllm_xargs,
            "hidden reasoning": self.include_reasoning is False,
            "logprobs": "message.output_text.logprobs" in (self.include or ()),
        }
        return next((name for name, holds in bars.items() if holds), None)
