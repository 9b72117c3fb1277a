"""Says in words why a worker's match of a prompt ends where it does."""

from collections.abc import Sequence

from warmroute_index.hit_rule import chain_hit_tokens
from warmroute_index.layout import DraftMode, GroupKind
from warmroute_proto.replies import PromptExplanation, WorkerMatch
from warmroute_proto.token_ids import unpack_ids
from warmroute_router.placement.loads import Source
from warmroute_router.placement.offers import Offer
from warmroute_router.request import Prompt
from warmroute_router.text.tokenizer import TextTokenizer

_QUOTED_CHARACTERS = 60
_KEPT = {GroupKind.SLIDING_WINDOW: "sliding window", GroupKind.RECURRENT: "recurrent state"}


def explain_prompt(
    prompt: Prompt,
    offers: Sequence[Offer],
    chosen: Offer,
    prefill: Offer | None,
    tokenizer: TextTokenizer,
    index_answered: bool,
    why_estimated: str | None,
) -> PromptExplanation:
    """`prefill` is given for a prompt that would be split, and `why_estimated` for one placed by its outline."""
    offers = [prefill if prefill and offer.worker is prefill.worker else offer for offer in offers]
    estimate = why_estimated and f"an estimate from the request's messages, at four bytes a token: {why_estimated}"
    workers = [
        WorkerMatch(
            worker=offer.worker.member.name,
            matched_tokens=offer.matched_tokens,
            predicted_cached_tokens=offer.known_tokens,
            price=offer.price,
            reason=_obstacle(prompt, offer, index_answered)
            or estimate
            or _end_of_match(prompt, offer, offers, tokenizer) + _shortfall(prompt, offer) + _loads(offer),
            host_tokens=offer.loaded_tokens.get(Source.HOST, 0),
            disk_tokens=offer.loaded_tokens.get(Source.DISK, 0),
            pulled_tokens=offer.loaded_tokens.get(Source.PEER, 0),
            pull_from=offer.peer.member.name if offer.peer else "",
        )
        for offer in offers
    ]
    prefill_worker = prefill.worker.member.name if prefill else ""
    return PromptExplanation(prompt.tokens, chosen.worker.member.name, workers, prefill_worker)


def _obstacle(prompt: Prompt, offer: Offer, index_answered: bool) -> str | None:
    member = offer.worker.member
    if member.only_prefills and offer.price is None:
        return "this worker only prefills, and would not get this prompt"
    if not member.only_prefills and (missing := prompt.missing_on(member)):
        return f"this worker has no {missing}" + (f" named {prompt.adapter!r}" if missing == "adapter" else " support")
    if offer.price is None and offer.worker.health.cause:
        return f"this worker gets {'no' if offer.worker.health.is_out else 'little'} work: {offer.worker.health.reason}"
    if offer.price is None:
        return f"the prompt and its output do not fit this worker's {member.max_sequence_tokens} tokens"
    if not member.prefix_caching:
        return "prefix caching is off on this worker"
    if prompt.tokens < member.layout.hash_unit_tokens:
        return f"the prompt is shorter than one block of {member.layout.hash_unit_tokens} tokens"
    if offer.guessed_tokens and not index_answered:
        return f"the index did not answer, but this worker was sent the first {offer.matched_tokens} tokens"
    if offer.guessed_tokens:
        return f"the index has missed events of this worker, which was sent the first {offer.matched_tokens} tokens"
    if not index_answered:
        return "the index did not answer, so what this worker holds is unknown"
    return None


def _end_of_match(prompt: Prompt, offer: Offer, offers: list[Offer], tokenizer: TextTokenizer) -> str:
    start, unit = offer.matched_tokens, offer.worker.member.layout.hash_unit_tokens
    if prompt.reusable_tokens <= start and prompt.reusable_tokens < prompt.tokens:
        return f"holds what can be reused: scoring starts at token {prompt.reusable_tokens}, so the rest must run"
    if start == prompt.tokens:
        return "holds the whole prompt, but its last block must run again to give the next token"
    if start + unit == prompt.tokens and offer.worker.member.layout.lookahead_tokens:
        return "holds every block but the last, whose draft KV depends on the token after the prompt"
    if start + unit > prompt.tokens:
        return f"holds every whole block; the last {prompt.tokens - start} of the prompt's tokens do not fill one"
    text = tokenizer.decode(unpack_ids(prompt.token_ids)[start : start + unit])
    quoted = "" if tokenizer.is_missing else f" ({text[:_QUOTED_CHARACTERS]!r})"
    block = f"lacks tokens {start} to {start + unit - 1}{quoted}"
    best = max(offers, key=lambda other: other.matched_tokens)
    if best.matched_tokens > start:
        return f"{block}, which {best.worker.member.name} holds"
    salted = " under this cache_salt" if prompt.cache_key else ""
    return f"{block}, as does every worker: they are new{salted}, differ from what was sent before, or were evicted"


def _loads(offer: Offer) -> str:
    places = {Source.HOST: "host memory", Source.DISK: "its disk", Source.PEER: offer.peer and offer.peer.member.name}
    parts = [f"{tokens} tokens from {places[source]}" for source, tokens in offer.loaded_tokens.items()]
    return f". It would load {' and '.join(parts)}" if parts else ""


def _shortfall(prompt: Prompt, offer: Offer) -> str:
    """Why the hit is shorter than the match."""
    layout = offer.worker.member.layout
    if offer.predicted_tokens < chain_hit_tokens(layout, prompt.reusable_tokens, offer.matched_tokens):
        kept = [name for kind, name in _KEPT.items() if any(group.kind is kind for group in layout.groups)]
        where = f" after token {offer.predicted_tokens}" if offer.predicted_tokens else ""
        return (
            f". It has no {' or '.join(kept) or 'draft KV'} to resume from{where}; running this prompt would keep one"
        )
    if layout.draft_mode is DraftMode.DROP and offer.predicted_tokens < offer.matched_tokens:
        return ". With --draft-cache drop, the end of a match runs again"
    return ""
