import asyncio
import contextlib
import dataclasses
import json
from types import SimpleNamespace

import aiohttp
import pytest
import requests

from configs.errors import LockstepError
from configs.schema import AgentConfig
from configs.user_code import UserCode
from reward.functions import Traits
from reward.plan import RewardPlan
from reward.rewards import Rewards
from reward.score import Score
from rollout.agents.generation import GenerationPlan
from rollout.tools.faults import is_the_tools_fault
from rollout.trajectory import ToolUse
from tests.support.rewards import checked_config
from tests.support.sessions import scored
from trainer.collection.failures import DraftWatch, FailureWatch
from trainer.collection.groups import Groups
from trainer.collection.launched import Collector, Launch
from trainer.collection.metrics.sessions import outcome_metrics
from trainer.collection.scoring import SessionScorer
from trainer.collection.supervisor import Supervisor
from trainer.data.stream import as_prompts
from trainer.event_loop import event_loop
from workers.decoding.requests import Drafts, Sampling


async def nothing(_):
    pass


def groups_of(run, rewards, config, loop):
    engine = SimpleNamespace(clients=[None], capacity=4, rounds=None, wake=lambda: None, sleep=None)
    agents = SimpleNamespace(run=run, is_single_turn=lambda row: True, release=nothing, resume=nothing)
    collector = Collector(engine, agents, SessionScorer(rewards, config), FailureWatch(config), Supervisor(loop))
    return Groups(collector, [], GenerationPlan(1, Sampling(), 9, 9, 0, False, 9, step=1))


def test_a_group_is_scored_while_another_is_still_generating():
    """The second group's generation is held up until the first has its score."""
    sample, first_scored, stop_reasons = scored("a", 0, 0, metadata={"stop_reason": "completed"}), asyncio.Event(), []

    async def run(task):
        if task.group:
            await asyncio.wait_for(first_scored.wait(), 30)
        return sample.session

    async def score(name, call):
        first_scored.set()
        stop_reasons.append(call.arguments["extra_info"]["stop_reason"])
        return [Score(1.0)]

    rows = [dataclasses.replace(sample.row, extra_info={"stop_reason": own}) for own in (None, "the row's")]
    with event_loop() as loop:
        plan = RewardPlan.of(checked_config({"reward.custom_reward_function.path": "unread.py"}).reward, rows, [])
        pool = SimpleNamespace(score=score, traits={"reward.custom_reward_function": Traits(1)})
        rewards = Rewards(plan, pool, {}, False)
        groups = groups_of(run, rewards, AgentConfig(), loop)
        groups.launch(list(map(Launch, as_prompts(rows, "1"))))
        assert [scored.score.value for [scored] in groups.take(2)] == [1.0, 1.0]
    assert stop_reasons == ["completed", "the row's"]


@contextlib.contextmanager
def collecting(settings=None):
    """Gives a function that collects one given session. Every scorer gives 1."""
    config = checked_config(settings or {})
    row = dataclasses.replace(scored("a", 0, 0).row, data_source="openai/gsm8k", ground_truth="1")
    plan, waiting = RewardPlan.of(config.reward, [row], []), []

    async def run(task):
        return waiting.pop()

    async def score(*_):
        return [Score(1.0)]

    def collect(session):
        waiting.append(session)
        groups.launch(list(map(Launch, as_prompts([row], "1"))))
        return groups.take(1)[0][0]

    with UserCode.given().in_use() as code:
        traits = {key: each.load(code).traits for key, each in plan.functions.items() if key.startswith("reward.c")}
    rewards = Rewards(plan, SimpleNamespace(score=score, traits=traits), {}, False)
    with event_loop() as loop:
        groups = groups_of(run, rewards, config.actor_rollout_ref.rollout.agent, loop)
        yield collect


@pytest.mark.parametrize("is_placed", [True, False], ids=["tool_agent", "a loop of verl's"])
@pytest.mark.parametrize(
    ("returns", "use", "expected"),
    [
        (None, "auto", 1.5),
        (None, "ignore", 1),
        ("sum(extra_info['tool_rewards'])", "auto", 1),
        ("1", "auto", None),
        ("1", "ignore", 1),
    ],
)
def test_a_tools_reward_counts_once_unless_the_user_says_otherwise(returns, use, expected, is_placed, tmp_path):
    settings = {"rollout.agent.turn_rewards": use} if use != "auto" else {}
    if returns:
        (path := tmp_path / "mine.py").write_text(f"def compute_score(extra_info, **others): return {returns}")
        settings["reward.custom_reward_function.path"] = path
    session = scored("a", 0, 0, metadata={"tool_rewards": [0.5]}).session
    if is_placed:
        session.final.add_turn_reward(0.5)
    with collecting(settings) as collect:
        if expected is None:
            with pytest.raises(LockstepError, match="turn_rewards to score"):
                collect(session)
        else:
            assert collect(session).score.value == expected


def test_a_failing_tool_is_counted_and_named_and_one_that_is_down_stops_the_run(caplog):
    def session(calls, faults):
        use = {"search": ToolUse(calls, faults, 0, "ConnectionError"), "calculator": ToolUse(90, cuts=1)}
        return dataclasses.replace(scored("a", 0, 0, metadata={}).session, tool_use=use)

    with collecting() as collect:
        metrics = outcome_metrics([collect(session(10, 5))], "rollout/", "reward/")
        assert (metrics["rollout/tool_calls/failed/ratio"], metrics["rollout/tool_calls/cut/count"]) == (0.05, 1)
        assert "5 of 10 calls of the tool search failed" in caplog.text and "calculator were cut" in caplog.text
        collect(session(3, 3))
        with pytest.raises(LockstepError, match=r"(?s)6 of 6 calls of the tool search .*ConnectionError"):
            collect(session(3, 3))


def test_a_refusal_of_the_models_arguments_is_no_fault_of_the_tools():
    def http(status):
        return aiohttp.ClientResponseError(None, (), status=status)

    wrapped = ValueError("no results")
    wrapped.__cause__ = ConnectionRefusedError()
    assert all(map(is_the_tools_fault, [wrapped, TimeoutError(), RuntimeError("down"), http(503), http(401)]))
    assert not any(map(is_the_tools_fault, [ValueError(), KeyError(), FileNotFoundError(), http(404)]))


def test_an_error_page_that_a_tool_reads_as_json_is_its_fault():
    assert is_the_tools_fault(json.JSONDecodeError("Expecting value", "<html>502 Bad Gateway</html>", 0))
    assert is_the_tools_fault(requests.JSONDecodeError("Expecting value", "no healthy upstream", 0))
    assert not is_the_tools_fault(json.JSONDecodeError("Expecting value", "{the model's own", 0))


def test_drafts_that_are_never_accepted_are_warned_of_once_each_time(caplog):
    watch, sample = DraftWatch(), scored("a", 0, 0)
    for step, accepted in enumerate([3, 0, 0, 1, 0], 1):
        session = dataclasses.replace(sample.session, drafts=Drafts(9, accepted, 3))
        watch.check([dataclasses.replace(sample, session=session)], step)
    assert [message[:17] for message in caplog.messages] == ["Step 2: none of 9", "Step 5: none of 9"]
