from warmroute_index import known_chains
from warmroute_index.hashing import ID_BYTES, chain, packed_encoding
from warmroute_index.known_chains import STRETCH_TOKENS, KnownChains
from warmroute_index.layout import CacheGroup, GroupKind, Layout
from warmroute_proto.token_ids import pack_ids

LAYOUT = Layout((CacheGroup(GroupKind.FULL, 16),), 16)


def test_only_what_is_new_under_a_cache_key_is_hashed_and_the_memory_is_bounded(monkeypatch):
    known, sizes = KnownChains(100_000), []
    monkeypatch.setattr(known_chains, "chain", lambda ids, *rest: sizes.append(len(ids)) or chain(ids, *rest))

    def hashed_tokens(tokens, cache_key):
        sizes.clear()
        token_ids = pack_ids(range(tokens))
        fresh = chain(token_ids, packed_encoding(cache_key=cache_key), 16)
        assert known.hashes(token_ids, LAYOUT, "", cache_key) == b"".join(fresh)
        return sum(sizes) // ID_BYTES

    tokens = 5 * STRETCH_TOKENS
    assert hashed_tokens(tokens, "ann") == tokens
    assert hashed_tokens(tokens + 100, "ann") == 100
    for other in "bcdefg":  # What has been used gets a second round.
        assert hashed_tokens(tokens, other) == tokens
    assert known.stretches.used_bytes <= 100_000
    assert hashed_tokens(tokens, "ann") == tokens
