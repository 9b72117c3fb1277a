from warmroute_index.hashing import KEY_BYTES
from warmroute_router.placement import sent_history
from warmroute_router.placement.sent_history import SentHistory


def chain(letters):
    return b"".join(letter.encode() * KEY_BYTES for letter in letters)


def test_it_forgets_as_a_cache_of_that_size_would_and_speaks_only_when_needed():
    history = SentHistory()
    for letters in ("abc", "de", "abcf", "abc", "ghi"):
        history.add(chain(letters), cache_units=7)
    assert history.guess_units(chain("abcf")) == 0
    history.is_needed = True
    assert [history.guess_units(chain(letters)) for letters in ("abcfx", "de", "ghx")] == [4, 0, 2]


def test_turns_that_share_their_start_still_stay_within_the_bound(monkeypatch):
    monkeypatch.setattr(sent_history, "_MAX_BYTES", 2000)
    history = SentHistory()
    history.is_needed = True
    for turn in ("b", *("a" * units for units in range(1, 100))):
        history.add(chain(turn), cache_units=10**6)
    assert [history.guess_units(chain(letters)) for letters in ("b", "a" * 200)] == [0, 99]
