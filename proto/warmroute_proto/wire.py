"""Converts the values in `jobs` to and from the messages of worker.proto."""

from collections.abc import Iterable

import msgspec

from warmroute_proto.errors import ServingError, UpstreamError, error_from_code
from warmroute_proto.jobs import (
    Cancel,
    Command,
    Count,
    Delta,
    Forward,
    Gauges,
    Load,
    Relayed,
    Report,
    Sample,
    Sampling,
    Score,
    Speeds,
    Submit,
    Update,
)
from warmroute_proto.token_ids import pack_ids, unpack_ids
from warmroute_proto.v1 import worker_pb2 as pb


def encode_command(command: Command) -> pb.Command:
    if isinstance(command, Cancel):
        return pb.Command(cancel=pb.Cancel(job_id=command.job_id))
    fields = msgspec.to_builtins(command, builtin_types=(bytes,))
    fields["sampling"]["logit_bias"] = dict(command.sampling.logit_bias)
    if command.forward:
        fields["forward"]["headers"] = dict(command.forward.headers)
    return pb.Command(submit=fields)


def decode_command(message: pb.Command) -> Command:
    if message.HasField("cancel"):
        return Cancel(message.cancel.job_id)
    submit, sampling = message.submit, message.submit.sampling
    return Submit(
        job_id=submit.job_id,
        prompt=submit.prompt,
        sampling=Sampling(
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            seed=sampling.seed,
            stop=tuple(sampling.stop),
            stop_token_ids=tuple(sampling.stop_token_ids),
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            repetition_penalty=sampling.repetition_penalty,
            logit_bias=tuple(sorted(sampling.logit_bias.items())),
            logprobs=sampling.logprobs if sampling.HasField("logprobs") else None,
            grammar=sampling.grammar,
            keep_special_tokens=sampling.keep_special_tokens,
        ),
        samples=tuple(Sample(sample.index, sample.delivered) for sample in submit.samples),
        cache_key=submit.cache_key,
        adapter=submit.adapter,
        score_from=submit.score_from if submit.HasField("score_from") else None,
        generation_prompt_at=submit.generation_prompt_at,
        forward=_decode_forward(submit.forward) if submit.HasField("forward") else None,
    )


def encode_update(update: Update) -> pb.Update:
    piece = update.relayed
    return pb.Update(
        job_id=update.job_id,
        count=pb.Count(cached_tokens=update.count.cached_tokens) if update.count else None,
        deltas=[_encode_delta(delta) for delta in update.deltas],
        error=_encode_error(update.error) if update.error else None,
        prompt_scores=_encode_scores(update.prompt_scores),
        relayed=pb.Relayed(body=piece.body, status=piece.status, content_type=piece.content_type) if piece else None,
    )


def decode_update(message: pb.Update) -> Update:
    count, piece = None, message.relayed
    if message.HasField("count"):
        count = Count(message.count.cached_tokens if message.count.HasField("cached_tokens") else None)
    return Update(
        job_id=message.job_id,
        count=count,
        deltas=tuple(map(_decode_delta, message.deltas)),
        error=_decode_error(message.error) if message.HasField("error") else None,
        prompt_scores=_decode_scores(message.prompt_scores),
        relayed=Relayed(piece.body, piece.status, piece.content_type) if message.HasField("relayed") else None,
    )


def encode_report(report: Report) -> pb.Report:
    return pb.Report(**msgspec.to_builtins(report, builtin_types=(bytes,)))


def decode_report(message: pb.Report) -> Report:
    others, gauges = message.others, message.gauges
    speeds = None
    if gauges.HasField("speeds"):
        s = gauges.speeds
        speeds = Speeds(s.step_seconds, s.prefill_token_seconds, s.prefill_pair_seconds, s.decode_context_seconds)
    return Report(
        worker_id=message.worker_id,
        others=Load(others.sequences, others.prefill_tokens, others.context_tokens),
        gauges=Gauges(
            gauges.used_tokens,
            gauges.pinned_tokens,
            gauges.prefill_tokens_per_second,
            gauges.preemptions,
            malformed_events=gauges.malformed_events,
            ignored_events=gauges.ignored_events,
            drafted_tokens=tuple(gauges.drafted_tokens),
            accepted_tokens=tuple(gauges.accepted_tokens),
            speeds=speeds,
        ),
        evicted_blocks=message.evicted_blocks,
        republishes=message.republishes,
        index_lag_seconds=message.index_lag_seconds,
    )


def _decode_forward(m: pb.Forward) -> Forward:
    return Forward(m.target, m.body, tuple(sorted(m.headers.items())), m.model, m.shape, m.token_ids, m.outline)


def _encode_error(error: ServingError) -> pb.Error:
    status = error.status if isinstance(error, UpstreamError) else 0
    return pb.Error(code=error.code, message=str(error), http_status=status)


def _decode_error(error: pb.Error) -> ServingError:
    if error.http_status:
        return UpstreamError(error.message, error.http_status)
    return error_from_code(error.code, error.message)


def _encode_delta(delta: Delta) -> pb.Delta:
    return pb.Delta(
        sample=delta.sample,
        token_ids=pack_ids(delta.token_ids),
        text=delta.text,
        finish_reason=delta.finish_reason,
        scores=_encode_scores(delta.scores),
    )


def _decode_delta(message: pb.Delta) -> Delta:
    token_ids, scores = unpack_ids(message.token_ids), _decode_scores(message.scores)
    return Delta(message.sample, token_ids, message.text, message.finish_reason or None, scores)


def _encode_scores(scores: Iterable[Score]) -> list[pb.Score]:
    return [
        pb.Score(logprob=s.logprob, top_ids=[token for token, _ in s.top], top_logprobs=[value for _, value in s.top])
        for s in scores
    ]


def _decode_scores(messages: Iterable[pb.Score]) -> tuple[Score, ...]:
    return tuple(map(_decode_score, messages))


def _decode_score(message: pb.Score) -> Score:
    return Score(message.logprob, tuple(zip(message.top_ids, message.top_logprobs, strict=True)))
