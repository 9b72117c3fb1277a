"""The command that makes a bill of usage logs, as a table, JSON or CSV."""

import csv
import io
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from decimal import MAX_PREC, Decimal, localcontext
from typing import Any

import click
import msgspec

from warmroute.billing.logs import Log, LogError
from warmroute.billing.totals import Month, Row, Totals
from warmroute.cli import flags
from warmroute.cli.config_file import ConfigFile, config_flag
from warmroute.cli.display import format_table, printable
from warmroute_proto.errors import quote

_BEFORE_FORMULA = re.compile(r"""(?:^|(?<=;))(?=[\s"]*[-+=@])""")
"""Where commas are decimal marks, a spreadsheet starts a new cell at a semicolon."""
_HEADINGS = {
    "month": "month",
    "key_name": "key",
    "model": "model",
    "requests": "requests",
    "prompt_tokens": "prompt tokens",
    "cached_tokens": "of them cached",
    "completion_tokens": "completion tokens",
    "cost": "cost",
    "saved": "cache saved",
}
_NAMES = ("month", "key_name", "model")


def _read_month(_context: click.Context, _parameter: click.Parameter, value: str | None) -> Month | None:
    if value is None:
        return None
    match = re.fullmatch(r"(\d{4})[-/](0?[1-9]|1[0-2])", value.strip(), re.ASCII)
    if not match:
        raise click.BadParameter(f"{quote(value)} is not a month such as 2026-12")
    return int(match[1]), int(match[2])


def _refuse_repeats(_context: click.Context, _parameter: click.Parameter, paths: tuple[str, ...]) -> tuple[str, ...]:
    seen: dict[tuple[int, int], str] = {}
    for path in paths:
        with suppress(OSError):  # Reading it will say why.
            status = os.stat(os.path.expanduser(path))
            identity = status.st_dev, status.st_ino
            if identity in seen:
                raise click.BadParameter(f"{seen[identity]} and {path} are one file, which would be billed twice")
            seen[identity] = path
    return paths


@click.command()
@click.argument("paths", metavar="LOG...", nargs=-1, required=True, callback=_refuse_repeats)
@config_flag
@click.option("--month", metavar="YYYY-MM", callback=_read_month, help="Count only this month, in UTC.")
@click.option("--by-month", is_flag=True, help="Give each month its own rows.")
@flags.json_flag
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def usage(
    paths: tuple[str, ...], config: ConfigFile, month: Month | None, *, by_month: bool, as_json: bool, as_csv: bool
) -> None:
    """Total usage logs by key and model, with the prices of --config.

    Each LOG is a file of --usage-log, plain or gzipped, or - for standard input.
    """
    if as_json and as_csv:
        raise click.UsageError("choose --json or --csv")
    logs = [Log(path) for path in paths]
    totals = Totals(month, by_month=by_month)
    try:
        for log in logs:
            totals.add(log.records())
    except LogError as error:
        raise click.ClickException(printable(str(error))) from None
    rows = totals.rows({name: entry.prices for name, entry in config.settings.models.items()})
    skipped_lines = sum(log.skipped_lines for log in logs)
    columns = [field.name for field in fields(Row) if field.name != "month" or month or by_month]
    if as_json:
        click.echo(_to_json(rows, columns, skipped_lines))
    elif as_csv:
        click.echo(_to_csv(rows, columns), nl=False)
    else:
        click.echo(_to_text(rows, columns))
    for warning in _warnings(logs, rows if config.path else ()):
        click.echo(printable(warning), err=True)


def _warnings(logs: Sequence[Log], priced_rows: Sequence[Row]) -> list[str]:
    warnings = []
    for log in logs:
        if log.damaged_lines:
            warnings.append(
                f"{log.name}: damaged lines skipped: {log.damaged_lines:,}. The first is {log.first_damage}"
            )
        if messages := log.skipped_lines - log.damaged_lines:
            warnings.append(f"{log.name}: a router's log messages skipped: {messages:,}")
    unpriced = sorted({row.model for row in priced_rows if row.model and row.cost is None})
    return warnings + [f"--config has no prices for {quote(model)}" for model in unpriced]


def _to_json(rows: Sequence[Row], columns: Sequence[str], skipped_lines: int) -> bytes:
    def exact(value: Any) -> Any:
        return msgspec.Raw(_plain(value).encode()) if isinstance(value, Decimal) else value

    objects = [{name: exact(getattr(row, name)) for name in columns} for row in rows]
    return msgspec.json.encode({"rows": objects, "skipped_lines": skipped_lines})


def _to_csv(rows: Sequence[Row], columns: Sequence[str]) -> bytes:
    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return _BEFORE_FORMULA.sub("'", printable(value))
        return _plain(value) if isinstance(value, Decimal) else value

    text = io.StringIO()
    csv.writer(text).writerows([columns, *([cell(getattr(row, name)) for name in columns] for row in rows)])
    return text.getvalue().encode()


def _to_text(rows: Sequence[Row], columns: Sequence[str]) -> str:
    if not rows:
        return "No request to bill."
    is_priced = any(row.cost is not None for row in rows)
    shown = [name for name in _HEADINGS if name in columns and (is_priced or name not in ("cost", "saved"))]
    parts = [_table([asdict(row) for row in rows], shown)]
    if estimates := [_estimated_part(row) for row in rows if row.estimated_requests]:
        parts += ["Of that, these are estimates:", _table(estimates, [name for name in shown if name != "saved"])]
    if unknown := sum(row.unknown_cached_requests for row in rows):
        parts.append(f"Requests whose cached tokens are unknown, and count as 0: {unknown:,}")
    return "\n\n".join(parts)


def _estimated_part(row: Row) -> dict[str, Any]:
    return {name: getattr(row, f"estimated_{name}", getattr(row, name)) for name in _HEADINGS}


def _table(rows: list[dict[str, Any]], columns: Sequence[str]) -> str:
    if len(rows) > 1:
        with localcontext(prec=MAX_PREC):
            sums = {name: sum(row[name] or 0 for row in rows) for name in columns if name not in _NAMES}
        rows = [*rows, dict.fromkeys(_NAMES, "") | sums | {columns[0]: "total"}]
    amounts = [value for row in rows for value in row.values() if isinstance(value, Decimal)]
    places = max([2, *(len(_plain(amount).partition(".")[2]) for amount in amounts)])

    def cell(value: Any) -> str | int:
        if isinstance(value, Decimal):
            return f"{value:,.{places}f}"
        return "-" if value is None else value

    return format_table([_HEADINGS[name] for name in columns], [[cell(row[name]) for name in columns] for row in rows])


def _plain(amount: Decimal) -> str:
    """With every digit, and neither an exponent nor zeros at the end."""
    with localcontext(prec=MAX_PREC):
        return f"{amount.normalize() + 0:f}"
