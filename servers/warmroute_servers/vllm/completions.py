"""A job as requests to vLLM's /v1/completions, and their streams as the job's updates. This does no I/O.

vLLM gives token ids, and our own code makes the text of them. So a token leaves only once its text is final, as
from any worker, and any cut can be resumed.
"""

from typing import Any

import msgspec

from warmroute_host.sample_output import SampleOutput
from warmroute_host.text_stream import Detokenizer, TextStream
from warmroute_proto.errors import EngineError, UpstreamError
from warmroute_proto.link.jobs import Count, Delta, Sample, Score, Submit, Update
from warmroute_proto.token_ids import count_ids
from warmroute_servers.backend import HttpCall
from warmroute_servers.id_lists import IdLists
from warmroute_servers.usage import ServerUsage


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]


class _Choice(msgspec.Struct, gc=False):
    index: int = 0
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] = []
    usage: ServerUsage | None = None
    error: Any = None


_CHUNKS = msgspec.json.Decoder(_Chunk)


class VllmCompletion:
    """A `Completion`. Call 0 speaks for the prompt: for its count, and for its scores."""

    def __init__(
        self,
        submit: Submit,
        model: str,
        headers: dict[str, str],
        context_tokens: int,
        detokenizer: Detokenizer,
        id_lists: IdLists,
    ) -> None:
        self._id_lists = id_lists
        self._submit = submit
        self._prompt_tokens = count_ids(submit.prompt)
        self._room_tokens = context_tokens - self._prompt_tokens
        self._awaits_scores = submit.score_from is not None and submit.score_from < self._prompt_tokens
        self._cached_tokens: int | None = None
        self._held: list[Delta] = []
        self._outputs: dict[int, SampleOutput] = {}
        for sample in submit.samples:
            left_tokens = min(submit.sampling.max_tokens, self._room_tokens) - count_ids(sample.delivered)
            text = TextStream(detokenizer, submit.sampling.stop)
            self._outputs[sample.index] = SampleOutput(sample.index, submit.sampling, text, left_tokens)
        if submit.samples == tuple(map(Sample, range(len(submit.samples)))):
            self._samples_by_call = [submit.samples]
        else:  # Each carries on from tokens of its own.
            self._samples_by_call = [(sample,) for sample in submit.samples]
        bodies = (self._body(model, number) for number in range(len(self._samples_by_call)))
        self.calls = [HttpCall("/v1/completions", body, headers) for body in bodies]

    def read(self, call_number: int, data: bytes) -> Update | None:
        chunk = _CHUNKS.decode(data)
        if chunk.error:
            raise UpstreamError.from_body(data)
        if call_number == 0 and chunk.usage and chunk.usage.cached_tokens is not None:
            self._cached_tokens = chunk.usage.cached_tokens
        samples = self._samples_by_call[call_number]
        prompt_scores: tuple[Score, ...] = ()
        for choice in chunk.choices:
            if not 0 <= choice.index < len(samples):
                raise EngineError(f"vLLM sent choice {choice.index} of {len(samples)}")
            sample = samples[choice.index].index
            if choice.logprobs:
                prompt_scores += self._take_scores(sample, choice.logprobs, len(choice.token_ids or ()))
            output = self._outputs.get(sample)
            if output is None or choice.finish_reason == "abort":
                continue
            token_ids = [] if output.finish_reason else choice.token_ids or []
            delta = output.extend_plainly(token_ids[0]) if len(token_ids) == 1 and not choice.finish_reason else None
            if delta := delta or output.extend(token_ids, choice.finish_reason):
                self._held.append(delta)
                if delta.finish_reason:
                    del self._outputs[sample]
        deltas: tuple[Delta, ...] = ()
        # A router stops listening at the last finish reason, and the count comes after that.
        if self._outputs and not self._awaits_scores:
            deltas = tuple(self._held)
            self._held.clear()
        if not deltas and not prompt_scores:
            return None
        return Update(self._submit.job_id, None, deltas, None, prompt_scores)

    def is_finished(self, call_number: int) -> bool:
        return not any(sample.index in self._outputs for sample in self._samples_by_call[call_number])

    def last_update(self) -> Update:
        if self._awaits_scores:
            raise EngineError("vLLM sent no logprobs for the prompt")
        return Update(self._submit.job_id, Count(self._cached_tokens), tuple(self._held))

    def _take_scores(self, sample: int, logprobs: _Logprobs, new_tokens: int) -> tuple[Score, ...]:
        """Give the sample those of its new tokens. Returns the prompt's, the first time that they come in front."""
        scores = self._scores(logprobs)
        echoed = max(len(scores) - new_tokens, 0)
        if sample in self._outputs:
            self._outputs[sample].scores += scores[echoed:]
        if not echoed or not self._awaits_scores:
            return ()
        self._awaits_scores = False
        return tuple(scores[self._submit.score_from : self._prompt_tokens])

    def _scores(self, logprobs: _Logprobs) -> list[Score]:
        """A score for each token. vLLM lists the drawn token among the likeliest, also where it is not one."""
        listed = self._submit.sampling.logprobs or 0
        scores = []
        for logprob, top in zip(logprobs.token_logprobs, logprobs.top_logprobs, strict=True):
            best = sorted((top or {}).items(), key=lambda item: -item[1])[:listed]
            scores.append(Score(logprob or 0.0, tuple((int(name.rpartition(":")[2]), value) for name, value in best)))
        return scores

    def _body(self, model: str, call_number: int) -> bytes:
        """A call's JSON. It has every sampling field, since vLLM takes unset ones from the generation config."""
        submit = self._submit
        sampling = submit.sampling
        samples = self._samples_by_call[call_number]
        first = samples[0]
        fields = {
            "model": model,
            "prompt": self._id_lists.write(submit.prompt + first.delivered, submit.cache_key),
            "n": len(samples),
            "max_tokens": max(1, min(sampling.max_tokens, self._room_tokens) - count_ids(first.delivered)),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": 0,
            # vLLM gives sample i of a request the seed plus i.
            "seed": (sampling.seed + first.index) % 2**62,
            "stop": sampling.stop,
            "stop_token_ids": sampling.stop_token_ids,
            "ignore_eos": True,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "repetition_penalty": sampling.repetition_penalty,
            "skip_special_tokens": not sampling.keep_special_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_token_ids": True,
        }
        optional = {
            "cache_salt": submit.cache_key,
            "logit_bias": dict(sampling.logit_bias),
            "structured_outputs": sampling.grammar and {"grammar": sampling.grammar},
            "echo": call_number == 0 and self._awaits_scores,
        }
        fields |= {name: value for name, value in optional.items() if value}
        if sampling.logprobs is not None:
            fields |= {"logprobs": sampling.logprobs, "return_tokens_as_token_ids": True}
        return msgspec.json.encode(fields)
