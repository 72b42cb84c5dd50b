"""Training metrics by data source and by tool."""

import dataclasses

from rollout.trajectory import CallRecord
from tests.support.sessions import scored
from trainer.collection.metrics.breakdown import commonest, source_metrics, tool_metrics


def test_each_source_has_its_own_figures():
    sessions = [
        scored("a", 0, 1.0, [[5] * 4], source="maths", extras={"acc": True, "pred": "1"}),
        scored("a", 1, 0.0, [[5] * 2], source="maths", extras={"acc": False}),
        scored("a", 2, 50.0, [[]], source="maths"),
        *(scored("b", index, 3.0, source="code") for index in range(2)),
    ]
    metrics = source_metrics(sessions, {"maths", "code", "absent"}, response_limit=4)
    names = ("sessions", "score/mean", "response_length/mean", "response_length/clip_ratio", "uniform_group_ratio")
    assert [metrics[f"data_source/maths/{name}"] for name in names] == [3, 0.5, 2, 1 / 3, 0]
    assert [metrics[f"data_source/code/{name}"] for name in names] == [2, 3, 2, 0, 1]
    assert {name: value for name, value in metrics.items() if "extra" in name or "absent" in name} == {
        "data_source/maths/reward_extra/acc/mean": 0.5
    }


def test_the_names_are_bounded_however_many_sources_and_extras_there_are():
    named = commonest([*map(str, range(1000)), "999"])
    sessions = [scored(str(row), 0, row, source=str(row), extras={f"test_{row}": 1}) for row in range(1000)]
    metrics = source_metrics(sessions, named, 9)
    assert "999" in named and len({name.split("/")[1] for name in metrics}) == 33
    assert metrics["data_source/_other/sessions"] == 968
    assert sum(name.startswith("data_source/_other/reward_extra/") for name in metrics) == 8


def test_each_tool_has_its_own_figures():
    def calling(*calls):
        usual = scored("a", 0, 0)
        records = [CallRecord(*call) for call in calls]
        return dataclasses.replace(usual, session=dataclasses.replace(usual.session, tool_calls=records))

    sessions = [calling(("find", False, 1.0), ("find", True, 2.0), ("", True, 0.0)), calling(("find", False, 6.0))]
    metrics = tool_metrics([*sessions, calling(), calling()])
    names = ("calls", "calls_per_session", "session_ratio", "failed/ratio")
    assert [metrics[f"tool/find/{name}"] for name in names] == [3, 0.75, 0.5, 1 / 3]
    assert (metrics["timing_per_call_s/find"], metrics["tool/_unknown/calls"]) == (3, 1)
    assert tool_metrics([calling()]) == {}
    assert tool_metrics([calling(*[(str(number), False, 0.0) for number in range(50)])])["tool/_other/calls"] == 18
