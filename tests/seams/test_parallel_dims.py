"""Which ranks work together, and whose reports count."""

import pytest

from configs.schema import Layout
from workers.parallel.dims import ParallelDims


@pytest.mark.parametrize(
    ("dims", "work", "reporters"),
    [
        (ParallelDims(Layout(), 3), "abc", [0, 1, 2]),
        (ParallelDims(Layout(tensor=2, pipeline=2), 8), "aabbaabb", [4, 6]),
        (ParallelDims(Layout(pipeline=3, fsdp_size=1), 6), "ababab", [4, 5]),
        (ParallelDims(Layout(pipeline=2, context=2), 8), "aabbaabb", [4, 6]),
        (ParallelDims(Layout(tensor=2, context=2), 8), "aaaabbbb", [0, 4]),
    ],
    ids=str,
)
def test_which_work_a_rank_holds_and_whose_reports_make_a_whole(dims, work, reporters):
    assert "".join(dims.work_by_rank("abc"[: dims.data])) == work
    assert dims.whole_of(range(dims.devices)) == reporters
