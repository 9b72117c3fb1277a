"""Reads a JSON body, refuses what we cannot honour, and gives fields their OpenAI names in errors."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec

from warmroute_proto.errors import InvalidRequestError, ServingError
from warmroute_router.apis.id_runs import RunPacker
from warmroute_router.apis.large_json import decode_in_pieces
from warmroute_router.limits import LARGE_BYTES, check_json_limits

# Fields of OpenAI, vLLM and SGLang that would change our own engine's output, with the values at which they do not.
# Any other unknown field, such as `user`, `metadata` or `prompt_cache_key`, is harmless.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("audio", "prompt_logprobs", "reasoning", "truncate_prompt_tokens", "web_search_options"), ()),
    **dict.fromkeys(("chat_template", "guided_grammar", "guided_regex", "regex", "ebnf", "grammar", "suffix"), ("",)),
    "stop_regex": ("", []),
    **dict.fromkeys(("guided_json", "json_schema", "lora_path", "prompt_embeds", "structured_outputs"), ()),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "documents", "functions", "guided_choice"), ([],)),
    **dict.fromkeys(("logits_processors", "mm_processor_kwargs", "vllm_xargs"), ([], {})),
    **dict.fromkeys(("include_stop_str_in_output", "no_stop_trim", "use_beam_search"), (False,)),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids"), (False,)),
    **dict.fromkeys(("min_p", "min_tokens", "mirostat", "no_repeat_ngram_size", "top_a"), (0,)),
    **dict.fromkeys(("best_of", "length_penalty", "num_beams", "repeat_penalty", "typical_p"), (1,)),
    "function_call": ("none",),
    "include_reasoning": (True,),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}

_FIELDS = msgspec.json.Decoder(dict[str, Any])
_Body = TypeVar("_Body")


class HttpError(ServingError):
    """A fault in the HTTP request itself, before any of its fields."""

    def __init__(self, status: int, problem: str, headers: Iterable[tuple[bytes, bytes]] = ()) -> None:
        super().__init__(problem)
        self.status = status
        self.headers = headers


def check_body(body: bytes) -> None:
    """Whether it is safe to decode. Raises HttpError."""
    try:
        check_json_limits(body)
    except ValueError as error:
        raise HttpError(HTTPStatus.BAD_REQUEST, f"the body is too complex: {error}") from None


def decode_object(body: bytes, ids_field: str | None = None) -> dict[str, Any]:
    """Raises HttpError. The lists of ids in `ids_field` must then be read through `id_runs.joined`."""
    body = body.removeprefix(b"\xef\xbb\xbf")
    try:
        if len(body) > LARGE_BYTES:
            return decode_in_pieces(body, RunPacker(ids_field)) if ids_field else decode_in_pieces(body)
        return _FIELDS.decode(body)
    except (ValueError, RecursionError) as error:
        raise HttpError(HTTPStatus.BAD_REQUEST, f"the body must be a JSON object: {error}") from None


def supported_fields(given: dict[str, Any], but: Collection[str] = ()) -> dict[str, Any]:
    """`but` names fields that this route honours, though others cannot."""
    fields = {name: value for name, value in given.items() if value is not None}
    for name, value in fields.items():
        if name in _UNSUPPORTED and name not in but and value not in _UNSUPPORTED[name] and not _is_moot(name, fields):
            raise InvalidRequestError("not supported; leave it out", field=name)
    return fields


def read_as(kind: type[_Body], fields: Mapping[str, Any]) -> _Body:
    """Like vLLM, this takes 3.0 and "3" for 3. Raises InvalidRequestError."""
    with typed_fields():
        return msgspec.convert(fields, kind, strict=False, str_keys=True)


@contextmanager
def typed_fields() -> Iterator[None]:
    """Turn msgspec's complaint about a field into ours."""
    try:
        yield
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at ")
        field = path.rpartition("`$")[2].strip("`.")
        if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
            field = f"{field}.{missing[1]}".lstrip(".")
            problem = "is required"
        raise InvalidRequestError(problem[:200], field=field) from None


def name_field(field: str, renames: Mapping[str, str]) -> str:
    """What an HTTP caller calls a field of the request path. `renames` are its route's, by how a field starts."""
    field = re.sub(r"^sampling\.|^prompts\[0\]\.chat\.", "", field)
    field = re.sub(r"^prompts(\[\d+\])?(\.text|\.token_ids)?", r"prompt\1", field)
    for ours, theirs in {"json_schema": "response_format", **renames}.items():
        if field.startswith(ours):
            return theirs + field.removeprefix(ours)
    return field


def _is_moot(name: str, fields: dict[str, Any]) -> bool:
    if name == "best_of":
        return bool(fields[name] == fields.get("n"))
    # Load generators send both, to fix the length of the output.
    runs_to_limit = fields.get("ignore_eos") is True and not fields.get("stop") and not fields.get("stop_token_ids")
    limit = fields.get("max_completion_tokens", fields.get("max_tokens"))
    return (
        name == "min_tokens" and runs_to_limit and {type(fields[name]), type(limit)} == {int} and fields[name] <= limit
    )
