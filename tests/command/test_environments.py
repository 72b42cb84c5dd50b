"""Environments through the real command, beginning with the manual's page."""

import asyncio
import dataclasses
import json
import re
import sqlite3
import uuid

import pytest

import trainer
from tests.support.command import as_mapping, read_lines, read_metrics, run_warm
from tests.support.manual import COMMANDS, after, block

ROOMS = ("hall", "kitchen", "study")
# A tiny random model writes no JSON. Here its first letter picks a room.
FORMAT = """
from rollout.tools import ParsedReply, ToolCall, register_format

@register_format("letter")
def letter(text, tools):
    rooms = ["hall", "kitchen", "study", "attic"]
    return ParsedReply("", [ToolCall("switch", {"room": rooms[ord(text[0]) % 4]})] if text else [])
"""
DARK_HOUSE = """

class DarkHouse(House):
    def reset(self, wanted, **row):
        self.wanted, self.lit = set(wanted), set()

async def brief(episode):
    # One token, since a random model's further ones would drown the gradient of its choice in noise.
    reply = await episode.conversation().reply(max_tokens=1)
    for call in episode.parse(reply).calls:
        await episode.tools.run(call)
"""
DICE = """
import sys

class Die:
    def reset(self, group_seed, **kwargs):
        self.face = group_seed % 1000
        return str(self.face)

class Coin(Die):
    def get_reward(self):
        return 0.5

FACTORIES = {"die": Die, "coin": Coin}

def reward_func(environments, **kwargs):
    faces = [environment.face for environment in environments]
    assert "torch" not in sys.modules
    return faces
"""


@pytest.fixture
def page(tiny_model, tmp_path):
    """Writes the page's files, and runs its command with further settings."""

    def run(settings, folder=tmp_path, check=True):
        folder.mkdir(exist_ok=True)
        for name in ("house.py", "house_reward.py"):
            (folder / name).write_text(block(f"# {name}"))
        (folder / "house.jsonl").write_text(block('{"prompt": "Leave only'))
        (folder / "letter.py").write_text(FORMAT)
        [words] = [words for page, words in COMMANDS if page == "how-to/environment.md"]
        tiny = {
            "model.path": tiny_model(),
            "rollout.multi_turn.function_tool_path": "letter.py",
            "rollout.multi_turn.format": "letter",
            "rollout.agent.max_turn_tokens": 24,
            "trainer.precision": "fp32",
            "trainer.total_training_steps": 1,
        }
        return run_warm(folder, tiny | settings, *after("trainer.main_ppo_sync", words), check=check)

    return run


def replayed(line):
    """The lamps that the line's calls leave on, and those that its prompt asks for."""
    task, seen = line["prompt"][0]["content"].split(". ")
    lit = set(re.findall(r"(\w+): on", seen))
    rooms = []
    for message in line["messages"]:
        rooms += [call["function"]["arguments"]["room"] for call in message.get("tool_calls", ())]
    for room in rooms[: len(line["session"]["tool_calls"])]:  # The last allowed reply's call does not run.
        lit ^= {room} & set(ROOMS)
    return lit, {room for room in ROOMS if room in task or "every" in task}


@pytest.mark.extended
def test_the_manuals_agent_is_graded_on_its_final_state(page, tmp_path):
    page({"reward.custom_reward_function.path": "house_reward.py", "rollout.n": 4})
    lines = read_lines(tmp_path / "house_sessions/1.jsonl")
    assert len(lines) == 16 and len({json.dumps(line["prompt"]) for line in lines}) == 4
    for line in lines:
        lit, wanted = replayed(line)
        grade = 1 - len(lit ^ wanted) / 3
        assert (line["session"]["grade"], line["score"]) == pytest.approx((grade, grade - 0.1 * len(lit)))
    metrics = read_metrics(tmp_path / "checkpoints/lockstep/house")[1]
    assert metrics["tool/switch/calls"] > 0 and metrics["rollout/cut_turns/count"] > 0
    assert metrics["actor/grad_norm"] > 0 and metrics["rollout/failed/count"] == 0


@pytest.mark.slow
def test_the_grade_alone_trains_and_a_resume_is_exact(page, tmp_path):
    assert "| " in page({"trainer.dry_run": True}).output
    settings = {"trainer.default_local_dir": "run", "trainer.rollout_data_dir": "rollouts", "trainer.save_freq": 1}
    settings |= {"rollout.n": 3, "trainer.total_training_steps": 2, "data.val_files": "house.jsonl"}
    page(settings, tmp_path / "whole")
    page(settings | {"trainer.total_training_steps": 1}, tmp_path / "resumed")
    page(settings, tmp_path / "resumed")
    dumps = [(tmp_path / name / "rollouts/2.jsonl") for name in ("whole", "resumed")]
    assert dumps[0].read_text() == dumps[1].read_text()
    for line in read_lines(dumps[0]):
        lit, wanted = replayed(line)
        assert line["score"] == pytest.approx(1 - len(lit ^ wanted) / 3)


@pytest.mark.slow
def test_the_agent_learns_from_the_grade_alone(page, tmp_path):
    """Every lamp is off at first. The one call scores 1 in the hall, and else 1/3 or 2/3."""
    settings = {"rollout.environment.factory": "dark.py:DarkHouse", "data.train_files": "hall.jsonl"}
    settings |= {"rollout.agent.agent_loop_config_path": "agents.yaml", "rollout.agent.default_agent_loop": "brief"}
    settings |= {"data.train_batch_size": 1, "rollout.n": 24, "actor.optim.lr": 5e-3}
    (tmp_path / "hall.jsonl").write_text(json.dumps({"prompt": "hall", "wanted": ["hall"]}))
    (tmp_path / "dark.py").write_text(block("# house.py") + DARK_HOUSE)
    (tmp_path / "agents.yaml").write_text("- {name: brief, _target_: dark.brief}")
    page(settings | {"trainer.total_training_steps": 12})
    grades = [step["critic/score/mean"] for step in read_metrics(tmp_path / "checkpoints/lockstep/house").values()]
    assert grades[0] < 0.7 and grades[-1] > 0.9


@pytest.mark.slow
def test_trls_files_need_no_prompt_and_remax_meets_the_same_task(tiny_model, tmp_path):
    (tmp_path / "dice.py").write_text(DICE)
    (tmp_path / "rows.csv").write_text("environment\ndie\ncoin\n")
    settings = {
        "model.path": tiny_model(),
        "data": "{train_files:rows.csv,val_files:rows.csv,train_batch_size:2,max_response_length:4,prompt_template:''}",
        "rollout.environment.factory": "dice.py:FACTORIES",
        "rollout.n": 2,
        "reward.custom_reward_function": "{path:dice.py,name:reward_func}",
        "algorithm.adv_estimator": "remax",
        "trainer": "{total_training_steps:1,default_local_dir:run,rollout_data_dir:rollouts}",
    }
    run_warm(tmp_path, settings)
    lines = read_lines(tmp_path / "rollouts/1.jsonl")
    assert sorted(line["environment"] is None for line in lines) == [False, False, True, True]
    for line in lines:
        [message] = line["prompt"]
        assert line["score"] == int(message["content"]) + (line["environment"] or 0) and line["advantage"] == 0
    assert "val-core/rows/reward/mean@1" in read_metrics(tmp_path / "run")[0]


@pytest.mark.slow
def test_a_reward_for_trl_reads_the_live_objects_of_a_given_class(tiny_model, tmp_path):
    closed = tmp_path / "closed"
    closed.mkdir()

    @dataclasses.dataclass
    class Item:
        price: int

    class Shop:
        def reset(self, price, **row):
            self.name = uuid.uuid4().hex
            self.database = sqlite3.connect(":memory:")
            self.items = {"tea": Item(price)}
            return f" {price}"

        async def _total(self, times):
            return self.items["tea"].price * times

        def _close(self):
            (closed / self.name).touch()

    async def worth(completions, environments, price, **columns):
        for shop, own in zip(environments, price, strict=True):
            assert not (closed / shop.name).exists() and not hasattr(shop, "missing")
            assert isinstance(shop, Shop) and shop.items["tea"] == Item(own)
            assert list(shop.database.execute("select ?", [own])) == [(own,)]
            with pytest.raises(sqlite3.OperationalError):
                shop.database.execute("nonsense")
        return await asyncio.gather(*(shop._total(2) for shop in environments))

    (tmp_path / "rows.jsonl").write_text('{"price": 1}\n{"price": 3}\n')
    settings = {
        "model.path": tiny_model(),
        "data": {"train_files": tmp_path / "rows.jsonl", "train_batch_size": 2, "max_response_length": 4},
        "data.prompt_template": "buy",
        "rollout.n": 2,
        "rollout.agent.num_workers": 2,
        "algorithm.adv_estimator": "grpo",
        "trainer.total_training_steps": 2,
        "trainer.default_local_dir": tmp_path / "run",
    }
    result = trainer.train(as_mapping(settings), environment=Shop, reward=worth)
    assert [step["critic/score/mean"] for step in result.metrics] == [4, 4]
    assert len(list(closed.iterdir())) == 8
