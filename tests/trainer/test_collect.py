import asyncio
import contextlib
import dataclasses
from types import SimpleNamespace

from configs.schema import AgentConfig
from reward.score import Score
from tests.support.sessions import scored
from trainer.collect import Collector
from trainer.data.stream import as_prompts


def test_a_group_is_scored_while_another_is_still_generating():
    """The second group's generation is held up until the first has its score."""
    sample, first_scored, stop_reasons = scored("a", 0, 0, metadata={"stop_reason": "completed"}), asyncio.Event(), []

    async def run(task):
        if task.group:
            await asyncio.wait_for(first_scored.wait(), 30)
        return sample.session

    async def begin(row, request, length, validating):
        first_scored.set()
        stop_reasons.append(request.extra_info["stop_reason"])
        return SimpleNamespace(row=row)

    async def finish(scorings, free_devices):
        return [Score(1.0)] * len(scorings)

    engine = SimpleNamespace(lease=lambda *_: contextlib.nullcontext(), wake=lambda: None, sleep=None)
    rows = [dataclasses.replace(sample.row, extra_info={"stop_reason": own}) for own in (None, "the row's")]
    with asyncio.Runner() as runner:
        rewards = SimpleNamespace(can_score=bool, begin=begin, finish=finish)
        collector = Collector(
            engine, SimpleNamespace(run=run, asks_at_once=lambda *_: False), rewards, AgentConfig(), runner
        )
        collected = collector.collect(as_prompts(rows, "1"), SimpleNamespace(samples=1, validating=False))
    assert [session.score.value for session in collected.sessions] == [1.0, 1.0]
    assert stop_reasons == ["completed", "the row's"]
