import pytest
import torch

from scripts.rehearsal.collectives import Call, bytes_into_node, mismatch


def call(kind="all-reduce", ranks=(0, 1), group="a", size=8, dtype=torch.float32):
    return Call(kind, group, tuple(ranks), dtype, size)


FIRST, SECOND = call(), call(group="b")
THERE, BACK = call("send", (0, 1)), call("send", (1, 0))


def test_ranks_that_agree_get_to_their_ends():
    with_a_stranger = call(ranks=(1, 9))
    assert not mismatch({0: [(FIRST,), (THERE, BACK)], 1: [(FIRST,), (with_a_stranger,), (BACK, THERE)]})


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([FIRST], [call(size=16)]),
        ([FIRST], [call(dtype=torch.bfloat16)]),
        ([FIRST], [call("all-gather")]),
        ([FIRST, FIRST], [FIRST]),
        ([FIRST, SECOND], [SECOND, FIRST]),
        ([THERE, BACK], [BACK, THERE]),
    ],
    ids=["size", "dtype", "kind", "count", "order of groups", "both send first"],
)
def test_ranks_that_disagree_are_named(first, second):
    problem = mismatch({0: [(each,) for each in first], 1: [(each,) for each in second]})
    assert "rank 0 is at" in problem and "rank 1 is at" in problem


@pytest.mark.parametrize(
    ("each", "expected"),
    [
        (call("all-reduce", range(4), size=1600), 0),
        (call("all-gather", range(16), size=1600), 1500),
        (call("all-reduce", range(16), size=1600), 3000),
        (call("reduce-scatter", range(0, 16, 4), size=1600), 4 * 1200),  # Four such groups cross the node.
        (call("send", (8, 0), size=1600), 8 * 1600),
        (call("send", (0, 8), size=1600), 0),
    ],
)
def test_bytes_count_only_between_nodes(each, expected):
    assert bytes_into_node([(each,)], rank=0, node_size=8) == expected
