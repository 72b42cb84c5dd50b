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


@pytest.fixture
def page(tiny_model, tmp_path):
    """Writes the page's files, and runs its command with further settings."""

    def run(settings, folder=tmp_path, check=True):
        folder.mkdir(exist_ok=True)
        for name in ("house.py", "house_reward.py"):
            (folder / name).write_text(block(f"# {name}"))
        (folder / "house.jsonl").write_text(block('{"prompt": "Leave only'))
        (folder / "letter.py").write_text(FORMAT)
        [words] = [words for page, words in COMMANDS if page == "environments.md"]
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
    page({"reward.custom_reward_function.path": "house_reward.py"})
    lines = read_lines(tmp_path / "house_sessions/1.jsonl")
    assert len(lines) == 32 and len({json.dumps(line["prompt"]) for line in lines}) == 4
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
