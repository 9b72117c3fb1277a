"""A worker's checks of a job. Routers check their callers, so these only guard a step against a faulty router."""

from warmroute_index.members import Capability
from warmroute_proto.errors import InvalidRequestError
from warmroute_proto.link.fit import Fit, fit_of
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
    highest = max(max(ids, default=0) for ids in (prompt, biased, *outputs))
    if highest >= vocab_size:
        raise InvalidRequestError(f"token id {highest} is outside the vocabulary of {vocab_size}")

    longest = len(prompt) + max(map(len, outputs))
    if fit_of(longest, sampling.max_tokens, max_sequence_tokens, max_sequence_tokens) is Fit.NONE:
        problem = "do not fit" if longest > max_sequence_tokens else "leave no room for output"
        raise InvalidRequestError(f"{longest} tokens {problem} in {max_sequence_tokens}")

    if submit.score_from is not None and not 1 <= submit.score_from <= len(prompt):
        raise InvalidRequestError(f"must be from 1 to {len(prompt)}, not {submit.score_from}", field="score_from")
    if not sampling.repetition_penalty > 0:
        raise InvalidRequestError(f"must be above 0, not {sampling.repetition_penalty}", field="repetition_penalty")

    for field, is_used, capability in (
        ("logprobs", sampling.logprobs is not None, Capability.LOGPROBS),
        ("score_from", submit.score_from is not None, Capability.LOGPROBS),
        ("grammar", bool(sampling.grammar), Capability.GRAMMAR),
    ):
        if is_used and capability not in capabilities:
            raise InvalidRequestError("this worker's engine does not support it", field=field)
