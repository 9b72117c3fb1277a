"""Embeddings, reranking and scores. Such a request goes whole to a server, and is placed by load alone."""

from collections.abc import Sequence

from msgspec.structs import replace

from warmroute_index.members import Member
from warmroute_proto.link.jobs import Forward, Sampling
from warmroute_proto.token_ids import ID_BYTES
from warmroute_router.intake.forwarded import ForwardedRequest, check_size
from warmroute_router.intake.outgoing import name_on_servers, read_settings, write_body
from warmroute_router.intake.prompts import Intake, cache_key
from warmroute_router.intake.refusals import refuse_fields_of_kinds, refuse_named_media, refuse_unsafe_fields
from warmroute_router.request import ForwardedPrompt, Prompt

_BYTES_PER_TOKEN = 4
_MOST_COUNTED_TOKENS = 2**16
"""A mirror is sent an id for each."""
_INPUT_FIELDS = ("query", "queries", "documents", "items", "text_1", "text_2", "data_1", "data_2")


def prepare_pooling(request: ForwardedRequest, intake: Intake, members: Sequence[Member]) -> ForwardedPrompt:
    """Its prompt has no real ids, only about as many. Raises ServingError."""
    fields = request.fields
    known = read_settings(fields, request.tenant)
    key = cache_key(request.tenant, known.cache_salt or "")
    refuse_unsafe_fields(fields)
    refuse_fields_of_kinds(fields, members)
    refuse_named_media(intake.items.recall(fields, key), key)
    for name in _INPUT_FIELDS:
        given = fields.get(name)
        refuse_named_media({"input": given if isinstance(given, list) else [given]}, key)
    adapter = intake.adapter_of(request.model, members)
    model = adapter or name_on_servers(request.model, members)
    body, relaying = write_body(request.api, request.body, fields, known, key, members, model)
    token_ids = bytes(ID_BYTES * min(1 + len(body) // _BYTES_PER_TOKEN, _MOST_COUNTED_TOKENS))
    check_size(body, token_ids)
    prompt = Prompt(
        token_ids,
        Sampling(max_tokens=1),
        cache_key=key,
        adapter=adapter,
        priority=known.priority or 0,
        stake=request.tenant.stake,
        skips_cache=True,
        is_pooling=True,
        forward=Forward(request.target, body, request.headers, model, token_ids=b""),
    )
    return ForwardedPrompt(prompt, False, replace(relaying, is_streamed=False, choices=1))
