"""The commands that call a running router: generate, status and explain."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
import grpc

from warmroute import Client, RequestError
from warmroute.cli import display, flags
from warmroute_host.sockets import join_address
from warmroute_proto.replies import to_json

_QUICK_CALL_SECONDS = 30.0

_request_flags = flags.together(
    click.option("--token-ids", is_flag=True, help='Read each PROMPT as token ids, such as "1,2,3".'),
    click.option("--max-tokens", type=int, help="The most tokens to generate for each choice.  [default: 128]"),
    click.option("--model", help="A served model name or an adapter."),
    click.option("--cache-salt", help="Share cached blocks only with requests that give the same salt."),
)


@click.command()
@click.argument("prompts", metavar="PROMPT...", nargs=-1, required=True)
@_request_flags
@click.option("--temperature", type=float, help="0 is greedy.  [default: the model's, else 1]")
@click.option("--top-p", type=float, help="Draw from the likeliest tokens that add up to this probability.")
@click.option("--top-k", type=int, help="Draw from this many of the likeliest tokens.")
@click.option("--seed", type=int, help="Make the draws repeatable.")
@click.option("-n", "--n", "n", type=int, help="Samples for each prompt.  [default: 1]")
@click.option("--stop", multiple=True, help="End before this string. May be repeated.")
@click.option("--stop-token-id", "stop_token_ids", type=int, multiple=True, help="End at this token. May be repeated.")
@click.option("--ignore-eos", is_flag=True, help="Go on past the model's end-of-sequence token.")
@click.option("--priority", type=int, help="Among waiting prompts, the lowest goes first.  [default: 0]")
@click.option("--timeout", type=click.FloatRange(0, 1e6, min_open=True), help="Give up after this many seconds.")
@flags.address_flags
@flags.json_flag
def generate(prompts: tuple[str, ...], token_ids: bool, as_json: bool, **options: Any) -> None:
    """Continue each PROMPT, all in one request. A PROMPT of - is read from standard input.

    The text goes to standard output and the usage to standard error.
    """
    contents = _read_prompts(prompts, token_ids)
    with _connect(options) as client:
        if as_json:
            click.echo(to_json(client.generate(contents, **options)))
        elif len(contents) == 1 and options["n"] in (None, 1):
            display.show_stream(client.stream(contents, **options))
        else:
            display.show_generation(client.generate(contents, **options))


@click.command()
@click.argument("prompts", metavar="[PROMPT]...", nargs=-1)
@_request_flags
@click.option("--request", "request_id", metavar="ID", help="Say why this recent request hit or missed.")
@flags.address_flags
@flags.json_flag
def explain(prompts: tuple[str, ...], token_ids: bool, request_id: str | None, as_json: bool, **options: Any) -> None:
    """Show where each PROMPT would go, and why.

    Lists each worker's match, its price, and why the match ends where it does. Nothing is run.
    """
    if bool(prompts) == bool(request_id):
        raise click.UsageError("give either a PROMPT or --request ID")
    if request_id:
        _explain_request(request_id.strip(), as_json, options)
        return
    contents = _read_prompts(prompts, token_ids)
    with _connect(options) as client:
        explanation = client.explain(contents, timeout=_QUICK_CALL_SECONDS, **options)
    if as_json:
        click.echo(to_json(explanation))
    else:
        display.show_explanation(explanation)


@click.command()
@flags.address_flags
@flags.json_flag
def status(as_json: bool, **options: Any) -> None:
    """Show a router's workers, their load and their caches."""
    with _connect(options) as client:
        state = client.status(timeout=_QUICK_CALL_SECONDS)
    if as_json:
        click.echo(to_json(state))
    else:
        display.show_status(state)


def _explain_request(request_id: str, as_json: bool, options: dict[str, Any]) -> None:
    with _connect(options) as client:
        request = client.explain_request(request_id, timeout=_QUICK_CALL_SECONDS)
    if as_json:
        click.echo(to_json(request))
    else:
        display.show_past_request(request)


@contextmanager
def _connect(options: dict[str, Any]) -> Iterator[Client]:
    """Takes the address flags out of `options`."""
    address, keys = join_address(options.pop("host"), options.pop("grpc_port")), options.pop("api_keys").keys
    authority, is_tls = options.pop("tls_ca"), options.pop("tls")
    try:
        with Client(address, api_key=keys[0].secret if keys else None, tls=authority or is_tls) as client:
            yield client
    except RequestError as error:
        if error.code() is grpc.StatusCode.UNAVAILABLE and "failed to connect" in error.details():
            raise click.ClickException(
                f"no router answers at {address}; start one with `warmroute serve`, or set --host and --grpc-port"
                if "refused" in error.details()
                else f"cannot connect to {address}; check --tls and --tls-ca against the router: {error.details()}"
            ) from None
        if error.code() is grpc.StatusCode.UNAUTHENTICATED and not keys:
            raise click.ClickException("this router needs --api-key, or WARMROUTE_API_KEY") from None
        raise click.ClickException(str(error)) from None


def _read_prompts(prompts: tuple[str, ...], token_ids: bool) -> list[str | list[int]]:
    try:
        texts = [sys.stdin.buffer.read().decode("utf-8-sig") if prompt == "-" else prompt for prompt in prompts]
    except UnicodeDecodeError as error:
        raise click.ClickException(f"standard input is not UTF-8: {error.reason} at byte {error.start}") from None
    return [_parse_ids(number, text) if token_ids else text for number, text in enumerate(texts)]


def _parse_ids(number: int, text: str) -> list[int]:
    words = re.findall(r"[^\s,]+", text.strip().removeprefix("[").removesuffix("]"))
    for word in words:
        if not re.fullmatch(r"-?[0-9]{1,20}", word):
            raise click.ClickException(f"prompts[{number}]: {word[:40]!r} is not a token id")
    return [int(word) for word in words]
