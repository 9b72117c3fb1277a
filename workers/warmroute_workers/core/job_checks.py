"""Routers check their callers' input. These checks guard the other sequences of a step against a router."""

from warmroute_index.members import Capability
from warmroute_proto.errors import InvalidRequestError
from warmroute_proto.link.jobs import Submit
from warmroute_proto.token_ids import unpack_ids


def check_job(
    submit: Submit, prompt: tuple[int, ...], vocab_size: int, max_sequence_tokens: int, capabilities: frozenset[str]
) -> None:
    """Raises InvalidRequestError."""
    sampling = submit.sampling
    if not prompt or not submit.samples:
        raise InvalidRequestError("a job needs a prompt and a sample")

    outputs = [unpack_ids(sample.delivered) for sample in submit.samples]
    biased = [token for token, _ in sampling.logit_bias]
    if (highest := max(max(ids, default=0) for ids in (prompt, biased, *outputs))) >= vocab_size:
        raise InvalidRequestError(f"token id {highest} is outside the vocabulary of {vocab_size}")

    longest = len(prompt) + max(map(len, outputs))
    if longest > max_sequence_tokens:
        raise InvalidRequestError(f"{longest} tokens do not fit in {max_sequence_tokens}")
    if longest == max_sequence_tokens and sampling.max_tokens:
        raise InvalidRequestError(f"{longest} tokens leave no room for output in {max_sequence_tokens}")

    if submit.score_from is not None and not 1 <= submit.score_from <= len(prompt):
        raise InvalidRequestError(f"score_from: must be from 1 to {len(prompt)}, not {submit.score_from}")
    if not sampling.repetition_penalty > 0:
        raise InvalidRequestError(f"repetition_penalty: must be above 0, not {sampling.repetition_penalty}")

    for field, is_used, capability in (
        ("logprobs", sampling.logprobs is not None, Capability.LOGPROBS),
        ("score_from", submit.score_from is not None, Capability.LOGPROBS),
        ("grammar", bool(sampling.grammar), Capability.GRAMMAR),
    ):
        if is_used and capability not in capabilities:
            raise InvalidRequestError(f"{field}: this worker's engine does not support it")
