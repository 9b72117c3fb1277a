from warmroute_index.memo import Memo


def test_the_oldest_unused_entry_goes_and_sizes_add_up():
    memo = Memo(35_000, lambda _, value: len(value))
    memo.keep(dict.fromkeys("abc", bytes(10_000)))
    full_bytes = memo.used_bytes
    assert memo.get("a")
    memo.keep({"d": bytes(10_000), "huge": bytes(35_000)})
    memo.keep({"d": b"d" * 10_000})
    assert [*memo.recall([*"abcd", "huge"])] == [*"acd"]
    assert (memo.get("d")[:1], memo.used_bytes) == (b"d", full_bytes)
