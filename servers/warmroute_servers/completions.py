"""A job as requests to a server's /v1/completions, and their replies as the job's updates. This does no I/O.

The server gives token ids, and our own code makes the text of them. So a token leaves only once its text is final, as
from any worker, and any cut can be resumed.

The cached count comes only at a reply's end. A job with stops that the server does not know must hang up before that,
so it first makes a *counting call* for one token, which it throws away. So does one whose calls would count wrongly.
"""

from http import HTTPStatus
from typing import Any

import msgspec

from warmroute_host.sample_output import SampleOutput
from warmroute_host.text_stream import Detokenizer, TextStream
from warmroute_proto.errors import EngineError, InvalidRequestError, UpstreamError
from warmroute_proto.link.jobs import Count, Delta, Sample, Score, Update
from warmroute_proto.token_ids import count_ids
from warmroute_servers.backend import HttpCall
from warmroute_servers.bodies import Bodies
from warmroute_servers.server_text import ServerTextOutput
from warmroute_servers.usage import ServerUsage

_PATH = "/v1/completions"
_COUNTING_CALL = -1
_NEVER_STREAMED = frozenset(("prompt_logprobs", "use_beam_search"))


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    tokens: list[str] = []


class _Choice(msgspec.Struct, gc=False):
    index: int = 0
    text: str = ""
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None
    prompt_logprobs: msgspec.Raw = msgspec.Raw()


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] = []
    usage: ServerUsage | None = None
    error: Any = None


_CHUNKS = msgspec.json.Decoder(_Chunk)


class TokenCompletion:
    """A `Completion`. Call 0 speaks for the prompt: for its scores, and for its count unless a counting call has."""

    def __init__(self, bodies: Bodies, headers: dict[str, str], detokenizer: Detokenizer) -> None:
        submit = bodies.submit
        sampling = submit.sampling
        if detokenizer.is_blank and bodies.has_unsent_stops:
            problem = f"{bodies.server_name} does not take so many, and the model has no tokenizer.json"
            raise InvalidRequestError(problem, field="stop")
        self._submit = submit
        self._headers = headers
        self._prompt_tokens = count_ids(submit.prompt)
        self._bodies = bodies
        self._server_fields = dict(sampling.server_fields)
        self.is_streamed = _NEVER_STREAMED.isdisjoint(self._server_fields)
        self._awaits_scores = submit.score_from is not None and submit.score_from < self._prompt_tokens
        self._cached_tokens: int | None = None
        self._prompt_logprobs = b""
        self._held: list[Delta] = []
        self._outputs: dict[int, SampleOutput | ServerTextOutput] = {}
        for sample in submit.samples:
            delivered_tokens = count_ids(sample.delivered)
            left_tokens = min(sampling.max_tokens, bodies.room_tokens) - delivered_tokens
            if detokenizer.is_blank:
                self._outputs[sample.index] = ServerTextOutput(sample.index, left_tokens)
            else:
                text = TextStream.of_sample(detokenizer, sampling, delivered_tokens)
                self._outputs[sample.index] = SampleOutput(sample.index, sampling, text, left_tokens)
        are_alike = submit.samples == tuple(map(Sample, range(len(submit.samples))))
        if are_alike and bodies.joins_samples and not self._awaits_scores:
            self._samples_by_call = [submit.samples]
        else:  # Each carries on from tokens of its own, or one alone echoes: vLLM 0.24 fails to stream two that do.
            self._samples_by_call = [(sample,) for sample in submit.samples]
        # A scored prompt never comes from the cache, so a counting call would double its prefill.
        self._may_hang_up = bodies.has_unsent_stops and self.is_streamed and not self._awaits_scores
        self._counts_apart = self._may_hang_up or bodies.counts_apart

    def first_calls(self) -> dict[int, HttpCall]:
        is_resumed = any(sample.delivered for sample in self._submit.samples)  # Its count would not be used.
        if self._counts_apart and not is_resumed:
            return {_COUNTING_CALL: HttpCall(_PATH, self._bodies.for_count(), self._headers)}
        return self._sample_calls()

    def calls_after(self, call_number: int) -> dict[int, HttpCall]:
        return self._sample_calls() if call_number == _COUNTING_CALL else {}

    def read(self, call_number: int, data: bytes) -> Update | None:
        chunk = _CHUNKS.decode(data)
        if chunk.error:
            raise self._error_in(data)
        if chunk.usage and call_number == (_COUNTING_CALL if self._counts_apart else 0):
            self._cached_tokens = chunk.usage.cached_tokens
        if call_number == _COUNTING_CALL:
            return None
        samples = self._samples_by_call[call_number]
        prompt_scores: tuple[Score, ...] = ()
        for choice in chunk.choices:
            if not 0 <= choice.index < len(samples):
                raise EngineError(f"{self._bodies.server_name} sent choice {choice.index} of {len(samples)}")
            sample = samples[choice.index]
            if choice.logprobs:
                prompt_scores += self._take_scores(call_number, sample, choice, choice.logprobs)
            if choice.prompt_logprobs and "prompt_logprobs" in self._server_fields:
                self._prompt_logprobs = bytes(choice.prompt_logprobs)
            output = self._outputs.get(sample.index)
            if output is None or choice.finish_reason == "abort":
                continue
            if delta := _extend(output, choice):
                self._held.append(delta)
                if delta.finish_reason:
                    del self._outputs[sample.index]
        deltas: tuple[Delta, ...] = ()
        # A router stops listening at the last finish reason, and the count comes after that.
        if self._outputs and not self._awaits_scores:
            deltas = tuple(self._held)
            self._held.clear()
        if not deltas and not prompt_scores:
            return None
        return Update(self._submit.job_id, None, deltas, None, prompt_scores)

    def is_finished(self, call_number: int) -> bool:
        samples = () if call_number == _COUNTING_CALL else self._samples_by_call[call_number]
        return not any(sample.index in self._outputs for sample in samples)

    @property
    def needs_no_more(self) -> bool:
        return self._may_hang_up and not self._outputs

    def last_update(self) -> Update:
        if self._awaits_scores:
            raise EngineError(f"{self._bodies.server_name} sent no logprobs for the prompt")
        count = Count(self._cached_tokens)
        return Update(self._submit.job_id, count, tuple(self._held), prompt_logprobs=self._prompt_logprobs)

    def _error_in(self, data: bytes) -> UpstreamError:
        error = UpstreamError.from_body(data)
        if self._submit.sampling.grammar and error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return UpstreamError(f"{error.problem}; {self._bodies.grammar_cure}", error.status)
        return error

    def _sample_calls(self) -> dict[int, HttpCall]:
        calls = {}
        for number, samples in enumerate(self._samples_by_call):
            echoes = number == 0 and self._awaits_scores
            body = self._bodies.for_samples(samples, is_streamed=self.is_streamed, echoes=echoes)
            calls[number] = HttpCall(_PATH, body, self._headers)
        return calls

    def _take_scores(self, call_number: int, sample: Sample, choice: _Choice, logprobs: _Logprobs) -> tuple[Score, ...]:
        """Give the sample those of its new tokens. Returns the prompt's, which come in front of call 0's first."""
        scores = self._scores(logprobs)
        echoed = self._prompt_tokens + count_ids(sample.delivered) if call_number == 0 and self._awaits_scores else 0
        if len(scores) < echoed:
            raise EngineError(f"{self._bodies.server_name} sent no logprobs for the prompt")
        if choice.token_ids is None:
            choice.token_ids = list(map(_id_of, logprobs.tokens[echoed:]))
        if sample.index in self._outputs:
            self._outputs[sample.index].scores += scores[echoed:]
        if not echoed:
            return ()
        self._awaits_scores = False
        return tuple(scores[self._submit.score_from : self._prompt_tokens])

    def _scores(self, logprobs: _Logprobs) -> list[Score]:
        """A score for each token. vLLM lists the drawn token among the likeliest, also where it is not one."""
        listed = None if "logprob_token_ids" in self._server_fields else self._submit.sampling.logprobs or 0
        scores = []
        for logprob, top in zip(logprobs.token_logprobs, logprobs.top_logprobs, strict=True):
            best = sorted((top or {}).items(), key=lambda item: -item[1])[:listed]
            scores.append(Score(logprob or 0.0, tuple((_id_of(name), value) for name, value in best)))
        return scores


def _extend(output: SampleOutput | ServerTextOutput, choice: _Choice) -> Delta | None:
    token_ids = [] if output.finish_reason else choice.token_ids or []
    if isinstance(output, ServerTextOutput):
        return output.take(token_ids, choice.text, choice.finish_reason)
    delta = output.extend_plainly(token_ids[0]) if len(token_ids) == 1 and not choice.finish_reason else None
    return delta or output.extend(token_ids, choice.finish_reason)


def _id_of(token: str) -> int:
    """Under `return_tokens_as_token_ids`, a token is spelt "token_id:17"."""
    return int(token.rpartition(":")[2])
