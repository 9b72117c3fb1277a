"""Text that does not repeat, drawn from what every Python has: its manual and its library's source."""

import pydoc_data.topics
import random
import sysconfig
from pathlib import Path

from tokenizers import Tokenizer

_PASSAGE_LINES = 3
_SAMPLE_PASSAGES = 1500


class _Passages:
    """Short passages. Joined at random, they give no run of a few hundred characters twice."""

    def __init__(self, passages: list[str], tokenizer: Tokenizer) -> None:
        self._passages = passages
        sample = "".join(random.Random(0).choices(passages, k=_SAMPLE_PASSAGES))
        self._token_characters = len(sample) / len(tokenizer.encode(sample).ids)

    def draw(self, tokens: int, rng: random.Random) -> str:
        """About that many tokens."""
        characters = round(tokens * self._token_characters)
        drawn = []
        lacking = characters
        while lacking > 0:
            drawn.append(rng.choice(self._passages))
            lacking -= len(drawn[-1])
        return "".join(drawn)[:characters]


class Texts:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._rng = random.Random(0)
        self._prose = _Passages(_sentences(), tokenizer)
        self._code = _Passages(_code_passages(), tokenizer)

    def prose(self, tokens: int) -> str:
        return self._prose.draw(tokens, self._rng)

    def code(self, tokens: int) -> str:
        return self._code.draw(tokens, self._rng)

    def token_ids(self, tokens: int) -> list[int]:
        """Exactly that many, of prose."""
        return self.tokenizer.encode(self.prose(2 * tokens)).ids[:tokens]

    def label(self) -> str:
        return self._rng.randbytes(12).hex()


def _sentences() -> list[str]:
    manual = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    return [f"{sentence}. " for sentence in manual.split(". ") if len(sentence) < 200]


def _code_passages() -> list[str]:
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    lines = [line for path in paths for line in path.read_text(encoding="utf-8").splitlines(keepends=True)]
    return ["".join(lines[start : start + _PASSAGE_LINES]) for start in range(0, len(lines), _PASSAGE_LINES)]
