"""The JSON of a job's calls to SGLang's /v1/completions. This does no I/O."""

from typing import Any

import msgspec

from warmroute_proto.errors import InvalidRequestError
from warmroute_proto.link.jobs import Sample
from warmroute_servers.bodies import Bodies

_NO_TOP_K = -1
_CONSTRAINTS = {"regex": "regex", "grammar": "ebnf"}
"""By their names in `structured_outputs`, which is how a schema comes too."""
_UNKNOWN_FIELDS = ("prompt_logprobs", "use_beam_search")
"""SGLang would pass over these, and the caller would miss them in the reply."""


class SglangBodies(Bodies):
    server_name = "SGLang"

    @property
    def joins_samples(self) -> bool:
        """It gives all samples of a call one seed."""
        return not self.submit.is_seeded

    @property
    def counts_apart(self) -> bool:
        """It computes the prompt of several samples first, and then reports that as their hit."""
        return len(self.submit.samples) > 1

    def for_samples(self, samples: tuple[Sample, ...], *, is_streamed: bool, echoes: bool) -> bytes:
        sampling = self.submit.sampling
        if sampling.logprobs is not None or sampling.grammar:
            raise InvalidRequestError("SGLang gives neither logprobs by token id, nor our grammars", field="sampling")
        fields = self._sample_fields(samples, is_streamed) | {
            "top_k": sampling.top_k or _NO_TOP_K,
            "stop": sampling.stop,
            "stop_token_ids": sampling.stop_token_ids,
            "no_stop_trim": sampling.keeps_stop_text,
            # With this it passes over every stop token. EOS is among ours, unless the caller ignores it.
            "ignore_eos": not sampling.stop_token_ids,
            "return_token_ids": True,
        }
        for name in sampling.left_to_server:
            del fields[name]
        return msgspec.json.encode(fields | _server_fields(dict(sampling.server_fields)))


def _server_fields(given: dict[str, bytes]) -> dict[str, Any]:
    for name in _UNKNOWN_FIELDS:
        if name in given:
            raise InvalidRequestError("SGLang does not support it", field=name)
    constraints = msgspec.json.decode(given.pop("structured_outputs", b"{}"))
    fields: dict[str, Any] = {name: msgspec.Raw(value) for name, value in given.items()}
    for name, value in constraints.items():
        if name == "json":
            fields["json_schema"] = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        elif name in _CONSTRAINTS:
            fields[_CONSTRAINTS[name]] = value
        elif value:
            raise InvalidRequestError("SGLang takes only json, regex and grammar", field="structured_outputs")
    return fields
