"""Converts the values in `jobs` to and from the messages of worker.proto."""

import msgspec

from warmroute_proto.errors import error_from_code
from warmroute_proto.jobs import (
    Cancel,
    Command,
    Count,
    Delta,
    Gauges,
    Load,
    Report,
    Sample,
    Sampling,
    Submit,
    Update,
)
from warmroute_proto.token_ids import pack_ids, unpack_ids
from warmroute_proto.v1 import worker_pb2 as pb


def encode_command(command: Command) -> pb.Command:
    fields = msgspec.to_builtins(command, builtin_types=(bytes,))
    return pb.Command(submit=fields) if isinstance(command, Submit) else pb.Command(cancel=fields)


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
        ),
        samples=tuple(Sample(sample.index, sample.delivered) for sample in submit.samples),
        cache_key=submit.cache_key,
    )


def encode_update(update: Update) -> pb.Update:
    return pb.Update(
        job_id=update.job_id,
        count=pb.Count(cached_tokens=update.count.cached_tokens) if update.count else None,
        deltas=[
            pb.Delta(sample=d.sample, token_ids=pack_ids(d.token_ids), text=d.text, finish_reason=d.finish_reason)
            for d in update.deltas
        ],
        error=pb.Error(code=update.error.code, message=str(update.error)) if update.error else None,
    )


def decode_update(message: pb.Update) -> Update:
    count = None
    if message.HasField("count"):
        count = Count(message.count.cached_tokens if message.count.HasField("cached_tokens") else None)
    return Update(
        job_id=message.job_id,
        count=count,
        deltas=tuple(Delta(d.sample, unpack_ids(d.token_ids), d.text, d.finish_reason or None) for d in message.deltas),
        error=error_from_code(message.error.code, message.error.message) if message.HasField("error") else None,
    )


def encode_report(report: Report) -> pb.Report:
    return pb.Report(**msgspec.to_builtins(report, builtin_types=(bytes,)))


def decode_report(message: pb.Report) -> Report:
    others, gauges = message.others, message.gauges
    return Report(
        worker_id=message.worker_id,
        others=Load(others.sequences, others.prefill_tokens, others.context_tokens),
        gauges=Gauges(gauges.used_tokens, gauges.pinned_tokens, gauges.prefill_tokens_per_second, gauges.preemptions),
    )
