"""The JSON of a job's calls to vLLM's /v1/completions."""

from typing import Any

import msgspec

from warmroute_proto.link.jobs import Sample, Sampling, Submit
from warmroute_proto.token_ids import count_ids
from warmroute_servers.id_lists import IdLists
from warmroute_servers.vllm.tiers import order_pull

_MAX_STOP_STRINGS = 4
_MAX_STOP_TOKENS = 128
_PRIORITY_BOUND = 2**31


def has_unsent_stops(sampling: Sampling) -> bool:
    """Whether there are more than vLLM takes. It then runs on past the others, which only we look for."""
    return len(sampling.stop) > _MAX_STOP_STRINGS or len(sampling.stop_token_ids) > _MAX_STOP_TOKENS


class CompletionBodies:
    def __init__(self, submit: Submit, model: str, room_tokens: int, id_lists: IdLists) -> None:
        self._submit = submit
        self._model = model
        self._room_tokens = room_tokens
        self._id_lists = id_lists

    def for_samples(self, samples: tuple[Sample, ...], *, is_streamed: bool, echoes: bool) -> bytes:
        """The samples have been delivered the same tokens. `echoes` asks for the prompt's scores too."""
        submit = self._submit
        sampling = submit.sampling
        first = samples[0]
        delivered_tokens = count_ids(first.delivered)
        max_tokens = max(1, min(sampling.max_tokens, self._room_tokens) - delivered_tokens)
        fields = self._call_fields(first.delivered, max_tokens, is_streamed) | {
            "n": len(samples),
            # vLLM would take unset ones from its own generation config.
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "repetition_penalty": sampling.repetition_penalty,
            "stop": sampling.stop[:_MAX_STOP_STRINGS],
            "stop_token_ids": sampling.stop_token_ids[-_MAX_STOP_TOKENS:],  # EOS is at the end.
            "ignore_eos": True,
            "skip_special_tokens": not sampling.keep_special_tokens,
            # With this and `echo`, vLLM 0.36 leaves out the prompt's scores. The ids are among the logprobs then.
            "return_token_ids": not echoes,
        }
        for name in sampling.left_to_server:
            del fields[name]
        optional = {
            "min_tokens": max(0, min(sampling.min_tokens - delivered_tokens, max_tokens)),
            "logit_bias": dict(sampling.logit_bias),
            "structured_outputs": sampling.grammar and {"grammar": sampling.grammar},
            "echo": echoes,
            "include_stop_str_in_output": sampling.keeps_stop_text,
        }
        fields |= {name: value for name, value in optional.items() if value}
        if submit.is_seeded:  # One request with a seed turns off vLLM's fused sampler for its whole batch.
            fields["seed"] = (sampling.seed + first.index) % 2**62  # vLLM gives sample i the seed plus i.
        if sampling.logprobs is not None:
            fields |= {"logprobs": sampling.logprobs, "return_tokens_as_token_ids": True}
        fields |= {name: msgspec.Raw(value) for name, value in sampling.server_fields}
        return msgspec.json.encode(fields)

    def for_count(self) -> bytes:
        """A call that only computes the prompt, and says how much of it was cached."""
        return msgspec.json.encode(self._call_fields(b"", max_tokens=1, is_streamed=True))

    def _call_fields(self, delivered: bytes, max_tokens: int, is_streamed: bool) -> dict[str, Any]:
        submit = self._submit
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
        if submit.pull:
            fields["kv_transfer_params"] = order_pull(submit.pull)
        if submit.priority:
            fields["priority"] = max(-_PRIORITY_BOUND, min(submit.priority, _PRIORITY_BOUND - 1))
        return fields
