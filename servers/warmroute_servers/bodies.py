"""The JSON of a job's calls to /v1/completions, as far as the kinds of server agree on it. This does no I/O."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec

from warmroute_proto.link.jobs import Sample, Submit
from warmroute_proto.token_ids import count_ids
from warmroute_servers.id_lists import IdLists


class Bodies(ABC):
    server_name: str
    grammar_cure = ""
    """For a server that fails on a job with a grammar."""

    def __init__(self, submit: Submit, model: str, context_tokens: int, id_lists: IdLists) -> None:
        self.submit = submit
        self.room_tokens = context_tokens - count_ids(submit.prompt)
        self._model = model
        self._id_lists = id_lists

    @property
    def has_unsent_stops(self) -> bool:
        """Whether there are more than the server takes. It then runs on past the others, which only we look for."""
        return False

    @property
    def joins_samples(self) -> bool:
        """Whether one call can make several samples."""
        return True

    @property
    def counts_apart(self) -> bool:
        """Whether the calls for the samples would not tell the true hit."""
        return False

    @abstractmethod
    def for_samples(self, samples: tuple[Sample, ...], *, is_streamed: bool, echoes: bool) -> bytes:
        """The samples have been delivered the same tokens. `echoes` asks for the prompt's scores too."""

    def for_count(self) -> bytes:
        """A call that only computes the prompt, and says how much of it was cached."""
        return msgspec.json.encode(self._call_fields(b"", max_tokens=1, is_streamed=True))

    def _sample_fields(self, samples: tuple[Sample, ...], is_streamed: bool) -> dict[str, Any]:
        sampling = self.submit.sampling
        first = samples[0]
        delivered_tokens = count_ids(first.delivered)
        max_tokens = max(1, min(sampling.max_tokens, self.room_tokens) - delivered_tokens)
        fields = self._call_fields(first.delivered, max_tokens, is_streamed) | {
            "n": len(samples),
            # A server would take unset ones from its own generation config.
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "repetition_penalty": sampling.repetition_penalty,
            "skip_special_tokens": not sampling.keep_special_tokens,
        }
        if min_tokens := max(0, min(sampling.min_tokens - delivered_tokens, max_tokens)):
            fields["min_tokens"] = min_tokens
        if sampling.logit_bias:
            fields["logit_bias"] = dict(sampling.logit_bias)
        if self.submit.is_seeded:  # One request with a seed turns off vLLM's fused sampler for its whole batch.
            fields["seed"] = (sampling.seed + first.index) % 2**62  # vLLM gives sample i the seed plus i.
        return fields

    def _call_fields(self, delivered: bytes, max_tokens: int, is_streamed: bool) -> dict[str, Any]:
        submit = self.submit
        fields = {
            "model": self._model,
            "prompt": self._id_lists.write(submit.prompt + delivered, submit.cache_key),
            "max_tokens": max_tokens,
            "stream": is_streamed,
        }
        if is_streamed:
            fields["stream_options"] = {"include_usage": True}
        if submit.cache_key:
            fields["cache_salt"] = submit.cache_key
        return fields
