"""Which session starts next, and where."""

import heapq
import random

from hypothesis import given
from hypothesis import strategies as st

from trainer.collection.dispatch import Dispatcher


def played(lengths, replicas, room, limit=None, known=False, scouts=False):
    """The step at which the last session ends, and each one's start and replica."""
    dispatcher = Dispatcher(replicas, room, limit)
    for number, group in enumerate(lengths):
        dispatcher.add(number, len(group), max(group) if known else None)
    if scouts:
        dispatcher.send_scouts()
    now, running, started, complete = 0, [], {}, []
    while True:
        for group, session, replica in dispatcher.deal():
            assert (group, session) not in started
            started[group, session] = (now, replica)
            heapq.heappush(running, (now + lengths[group][session], group, session, replica))
        assert len(running) <= (limit or replicas * room)
        assert all(sum(each[3] == replica for each in running) <= room for replica in range(replicas))
        if not running:
            assert sorted(complete) == list(range(len(lengths))) and not dispatcher.waiting
            return now, started
        assert not dispatcher.waiting or len({each[3] for each in running}) == replicas or limit
        now, group, session, _ = heapq.heappop(running)
        if dispatcher.note_end(group, session, lengths[group][session]):
            complete.append(group)


@given(
    st.lists(st.lists(st.integers(1, 50), min_size=1, max_size=5), min_size=1, max_size=12),
    st.integers(1, 3),
    st.integers(1, 8),
    st.none() | st.integers(1, 9),
    st.booleans(),
    st.booleans(),
)
def test_every_session_starts_once_within_the_limits_and_no_replica_is_dry_while_one_waits(
    lengths, replicas, room, limit, known, scouts
):
    _, started = played(lengths, replicas, room, limit, known, scouts)
    assert len(started) == sum(map(len, lengths))
    for number, group in enumerate(lengths):
        if len(group) <= min(room, limit or room) and not scouts:
            assert len({started[number, session] for session in range(len(group))}) == 1


def test_a_replica_that_runs_dry_takes_all_the_waiting_work():
    end, started = played([[100], *[[5]] * 10], replicas=2, room=1)
    assert end == 100 and {started[group, 0][1] for group in range(1, 11)} == {1}


def test_earlier_lengths_and_finished_siblings_each_shorten_a_crowded_batch():
    draws = random.Random(0)
    totals = {"blind": 0, "scouts": 0, "known": 0}
    for _ in range(20):
        medians = [draws.lognormvariate(4, 1) for _ in range(64)]
        lengths = [[1 + int(median * draws.lognormvariate(0, 0.3)) for _ in range(8)] for median in medians]
        for name in totals:
            totals[name] += played(lengths, 2, 48, known=name == "known", scouts=name == "scouts")[0]
    assert totals["known"] < totals["scouts"] < 0.95 * totals["blind"], totals


def test_no_scout_goes_ahead_if_all_fit():
    _, started = played([[3, 4], [5, 6]], replicas=2, room=2, scouts=True)
    assert started == {(0, 0): (0, 0), (0, 1): (0, 0), (1, 0): (0, 1), (1, 1): (0, 1)}


def test_groups_that_are_left_over_start_before_any_new_one_the_oldest_first():
    dispatcher = Dispatcher(1, 4, None)
    dispatcher.add(0, 2, 3)
    dispatcher.add(1, 2, None)
    dispatcher.begin_step()
    dispatcher.add(2, 2, None)
    dispatcher.add(3, 2, 1000)
    dispatcher.send_scouts()
    assert [placement.group for placement in dispatcher.deal()] == [0, 0, 1, 1]
