import json
import random

from warmroute_proto.token_ids import pack_ids
from warmroute_servers import id_lists
from warmroute_servers.id_lists import IdLists


def test_ids_read_the_same_whatever_was_written_before():
    rng, lists = random.Random(0), IdLists()
    text = [rng.randrange(2 ** rng.randint(1, 32)) for _ in range(5000)]
    for length in (0, 1, 1023, 1024, 1025, 2048, *rng.choices(range(5000), k=30)):
        token_ids = text[:length] + rng.choices(range(9), k=rng.choice((0, 0, 1100)))
        assert json.loads(bytes(lists.write(pack_ids(token_ids), ""))) == token_ids


def test_a_known_stretch_is_skipped_only_under_its_own_cache_key(monkeypatch):
    written, unpack = [], id_lists.unpack_ids
    monkeypatch.setattr(id_lists, "unpack_ids", lambda packed: written.append(packed) or unpack(packed))
    lists, counts = IdLists(), []
    for cache_key in "aab":
        lists.write(pack_ids(range(2048)), cache_key)
        counts.append(len(written))
    assert counts == [2, 2, 4]
