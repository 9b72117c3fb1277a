from warmroute_router.observing.figures import EVERYONE, Minute
from warmroute_router.observing.history import History

EMPTY = Minute(0, 0, None)


def test_a_minute_has_a_tenants_known_counts_and_mean_wait():
    history = History()
    history.add("alice", 6000, 100, 64, 0.25)
    history.add("alice", 6059, 500, None, 0.75)
    history.add("alice", 6060, 10, 0, None)
    history.add("bob", 6060, 30, 16, 2.0)
    assert history.last_hour("alice", 6120) == [*[EMPTY] * 57, Minute(100, 64, 0.5), Minute(10, 0, None), EMPTY]
    assert history.last_hour(EVERYONE, 6060)[-1] == Minute(40, 16, 2.0)


def test_what_processes_hand_over_counts_once_and_is_kept_for_an_hour():
    parent, processes = History(), [History(), History()]
    for minute in range(200):
        for process in processes:
            process.add("", minute * 60, minute, 0, None)
        for process in processes * 2:
            parent.take(process.hand_over())
    assert [minute.prompt_tokens for minute in parent.last_hour("", 199 * 60)] == list(range(280, 400, 2))
    assert len(parent.hand_over()) == 60
