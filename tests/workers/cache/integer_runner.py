"""A runner for any layout that keeps checksums in place of tensors, and fails on reading a wrong one."""

import pickle
import zlib
from itertools import accumulate

from warmroute_index.hit_rule import window_start
from warmroute_index.layout import DraftMode, GroupKind
from warmroute_proto.link.jobs import Score
from warmroute_proto.token_ids import pack_ids


def next_token(token_ids):
    return 300 + zlib.crc32(pack_ids(token_ids)) % 3


def continuation(prompt, tokens):
    token_ids = list(prompt)
    for _ in range(tokens):
        token_ids.append(next_token(token_ids))
    return token_ids[len(prompt) :]


class IntegerRunner:
    """Each slot and each state holds the checksum of the prefix that made it, on every page of its block.

    With an `rng` it also drafts, mostly right. In a draft mode it keeps a head's KV, which covers one more token.
    """

    vocab_size, context_tokens = 2000, 8192
    capabilities = frozenset({"logprobs"})
    page_bytes = 1000

    def __init__(self, layout, rng=None):
        self.layout = layout
        self.steps = []
        self._rng = rng
        self._pages = {}

    @property
    def computed_tokens(self):
        return sum(map(sum, self.steps))

    def run(self, chunks):
        self.steps.append([chunk.tokens for chunk in chunks])
        for chunk in chunks:
            for source, target in chunk.copies:
                self._pages.update({to: dict(self._pages[page]) for page, to in zip(source, target, strict=True)})
        new_tokens = [self._verify(chunk) for chunk in chunks]
        for chunk, tokens in zip(chunks, new_tokens, strict=True):
            self._write(chunk, tokens)
        for chunk, tokens in zip(chunks, new_tokens, strict=True):
            self._read_back(chunk, tokens)
            if positions := chunk.scored_positions:
                assert chunk.start < positions[0], "a score needs logits that the step does not have"
                chunk.sequence.add_prompt_scores([Score(-position) for position in positions])
            if tokens and self._rng:
                right = continuation(chunk.sequence.token_ids + tokens, 4)
                chunk.sequence.draft_ids = tuple(token if self._rng.random() < 0.7 else 303 for token in right)
        return new_tokens

    def read_block(self, block):
        return memoryview(pickle.dumps([self._pages.get(page, {}) for page in block]))

    def write_block(self, block, payload):
        self._pages.update(zip(block, pickle.loads(payload), strict=True))

    def _verify(self, chunk):
        if not chunk.draws_token:
            assert not chunk.drafts
            return []
        tokens = continuation(chunk.sequence.token_ids, len(chunk.drafts) + 1)
        return tokens[: 1 + next((at for at, draft in enumerate(chunk.drafts) if draft != tokens[at]), len(tokens))]

    def _write(self, chunk, tokens):
        ran = checksums([*chunk.sequence.token_ids[: chunk.end], *chunk.drafts])
        computed = chunk.end + max(0, len(tokens) - 1)
        for group, table in zip(self.layout.groups, chunk.sequence.block_tables, strict=True):
            if group.kind is GroupKind.RECURRENT:
                assert not chunk.start or self._get(table[0], "state") == ran[chunk.start], "a wrong state"
                self._set(table[0], "state", ran[computed])
                continue
            for at in range(chunk.start, len(ran) - 1):
                self._set(table[at // group.block_tokens], at % group.block_tokens, ran[at + 1])
            for slot, value in self._head_slots(group, chunk, tokens, chunk.start):
                self._set(table[slot // group.block_tokens], ("head", slot % group.block_tokens), value)
        for position, block in chunk.saves:
            self._set(block, "state", ran[position])

    def _read_back(self, chunk, tokens):
        known = checksums(chunk.sequence.token_ids[: chunk.end])
        for group, table in zip(self.layout.groups, chunk.sequence.block_tables, strict=True):
            if group.kind is not GroupKind.RECURRENT:
                size = group.block_tokens
                for at in range(window_start(group, chunk.start), chunk.end):
                    assert self._get(table[at // size], at % size) == known[at + 1], "KV of another prefix"
                for slot, value in self._head_slots(group, chunk, tokens, 0):
                    assert self._get(table[slot // size], ("head", slot % size)) == value, "wrong draft KV"

    def _head_slots(self, group, chunk, tokens, first):
        """The head's KV for each position from `first` on, as (slot, value)."""
        shift = self.layout.draft_mode is DraftMode.DROP
        if group.kind is not GroupKind.FULL or not (self.layout.drop_tokens(group) or self.layout.lookahead_tokens):
            return []
        known = checksums(chunk.sequence.token_ids[: chunk.end + 1] + tokens)
        slots = [(at + shift, known[at + 2]) for at in range(first, len(known) - 2)]
        assert all(slot < chunk.reserved_end for slot, _ in slots)
        return slots

    def _set(self, block, key, value):
        assert block, "a write to a block that was let go"
        for page in block:
            self._pages.setdefault(page, {})[key] = value

    def _get(self, block, key):
        (value,) = {self._pages[page].get(key) for page in block}
        return value


def checksums(token_ids):
    """Item n stands for the first n tokens."""
    return list(accumulate(token_ids, lambda total, token: (total * 1009 + token) % (2**61 - 1), initial=1))
