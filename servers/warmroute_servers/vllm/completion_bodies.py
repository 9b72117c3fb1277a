"""The JSON of a job's calls to vLLM's /v1/completions. This does no I/O."""

from typing import Any

import msgspec

from warmroute_proto.link.jobs import Sample
from warmroute_servers.bodies import Bodies
from warmroute_servers.vllm.tiers import transfer_for

_MAX_STOP_STRINGS = 4
_MAX_STOP_TOKENS = 128
_PRIORITY_BOUND = 2**31


class VllmBodies(Bodies):
    server_name = "vLLM"
    grammar_cure = (
        "vLLM may keep to a grammar engine that cannot read ours, "
        "so start it with --structured-outputs-config.backend guidance"
    )

    _has_called = False
    """A hand-off is good for one call. Its blocks are freed then."""

    @property
    def has_unsent_stops(self) -> bool:
        sampling = self.submit.sampling
        return len(sampling.stop) > _MAX_STOP_STRINGS or len(sampling.stop_token_ids) > _MAX_STOP_TOKENS

    def for_samples(self, samples: tuple[Sample, ...], *, is_streamed: bool, echoes: bool) -> bytes:
        sampling = self.submit.sampling
        fields = self._sample_fields(samples, is_streamed) | {
            "top_k": sampling.top_k,
            "stop": sampling.stop[:_MAX_STOP_STRINGS],
            "stop_token_ids": sampling.stop_token_ids[-_MAX_STOP_TOKENS:],  # EOS is at the end.
            "ignore_eos": True,
            # With this and `echo`, vLLM 0.36 leaves out the prompt's scores. The ids are among the logprobs then.
            "return_token_ids": not echoes,
        }
        for name in sampling.left_to_server:
            del fields[name]
        optional = {
            "structured_outputs": sampling.grammar and {"grammar": sampling.grammar},
            "echo": echoes,
            "include_stop_str_in_output": sampling.keeps_stop_text,
        }
        fields |= {name: value for name, value in optional.items() if value}
        if sampling.logprobs is not None:
            fields |= {"logprobs": sampling.logprobs, "return_tokens_as_token_ids": True}
        fields |= {name: msgspec.Raw(value) for name, value in sampling.server_fields}
        return msgspec.json.encode(fields)

    def _call_fields(self, delivered: bytes, max_tokens: int, is_streamed: bool) -> dict[str, Any]:
        submit = self.submit
        fields = super()._call_fields(delivered, max_tokens, is_streamed)
        if not (submit.handoff and self._has_called) and (transfer := transfer_for(submit)):
            fields["kv_transfer_params"] = transfer
        self._has_called = True
        if submit.priority:
            fields["priority"] = max(-_PRIORITY_BOUND, min(submit.priority, _PRIORITY_BOUND - 1))
        return fields
