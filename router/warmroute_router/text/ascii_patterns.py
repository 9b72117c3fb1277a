"""Translates a tokenizer's regular expression into one of Python's that matches the same in ASCII text."""

import re
import unicodedata

_ESCAPE = r"\\p\{[LMNPS][a-z]?\}|\\[sSdrnt]|\\[^\w<>]"
_IN_CLASS = rf"{_ESCAPE}|(?!&&|--|\|\||~~)[^\\\[\]]"
_CLASS = rf"\[\^?(?:{_IN_CLASS})+\]"
_PART = re.compile(rf"{_CLASS}|{_ESCAPE}|\(\?(?:i?:|[!=])|\{{\d,\d\}}(?![+?])|[\w' |)?*+]")
"""What means the same in both languages. Anchors, for one, do not."""
_CATEGORY = re.compile(r"\\p\{(\w+)\}|\\.")


def ascii_pattern(source: str) -> re.Pattern[str] | None:
    """The whole match is its one group. None if the source has anything that is not known to be safe."""
    parts = _PART.findall(source)
    if "".join(parts) != source:
        return None
    classes = [f"[{part}]" if part.startswith(r"\p") else part for part in parts]
    try:
        pattern = re.compile(f"({_CATEGORY.sub(_spell_out, ''.join(classes))})", re.ASCII)
    except re.error:
        return None
    return None if pattern.match("") else pattern


def _spell_out(escape: re.Match[str]) -> str:
    """A category's ASCII characters, behind one that is not ASCII, so that no class is empty."""
    if not escape[1]:
        return escape[0]
    members = [code for code in range(0x80) if unicodedata.category(chr(code)).startswith(escape[1])]
    return "".join(f"\\x{code:02x}" for code in (0x80, *members))
