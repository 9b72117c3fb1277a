"""The releases of vLLM from which on something is safe to send."""

SALTS_MESSAGES = (0, 27)
"""Older ones ignore `cache_salt` on /v1/messages, so one tenant would hit another's prompts."""

SURVIVES_GRAMMARS = (0, 26)
"""A server keeps to the grammar engine of its first request. Older ones die of a grammar that this cannot read."""

REPEATS_PREFILL_COUNTS = (0, 32)
"""On the decode leg of a split prompt, older ones report all of it as cached."""


def is_older(version: tuple[int, ...], release: tuple[int, ...]) -> bool:
    """A server that does not tell its version is taken for a new one."""
    return () < version < release


def spell(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def version_notes(version: tuple[int, ...]) -> list[str]:
    notes = []
    if is_older(version, SALTS_MESSAGES):
        notes.append(
            f"vLLM {spell(version)} ignores cache_salt on /v1/messages, so it gets none of those requests that have "
            f"a salt or an API key; upgrade it to {spell(SALTS_MESSAGES)}"
        )
    if is_older(version, SURVIVES_GRAMMARS):
        notes.append(
            f"vLLM {spell(version)} can die of a schema that its grammar engine cannot read; "
            f"upgrade it to {spell(SURVIVES_GRAMMARS)}"
        )
    return notes
