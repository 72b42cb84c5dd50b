"""A batch policy is one class, written here with no change to Lockstep."""

import asyncio
import functools

import pytest

from configs.user_code import UserCode
from tests.support.command import assert_same_bits, read_lines, read_metrics, toy_settings
from tests.support.sessions import config_with
from trainer.collection.policies import Filled
from trainer.run import entry
from trainer.run.launch import launch
from trainer.run.rollouts import start_rollouts
from trainer.run.stopping import Stop
from workers.decoding.requests import Request, Sampling


def train(folder, model, policy, steps, code=None, drive=lambda trainer: trainer.fit()):
    folder.mkdir(exist_ok=True)
    settings = toy_settings(folder, model) | {"algorithm.adv_estimator": "grpo", "data.shuffle": False}
    settings |= {"data.train_batch_size": 2, "trainer.save_freq": None, "trainer.total_training_steps": steps}
    code = code or UserCode.given()
    config = config_with(settings | code.settings())
    source = functools.partial(start_rollouts, policy=policy)
    launch(config, code, Stop(), lodging=entry._warm[0], start_source=source, drive=drive)


def trained(folder, step):
    """The uid and the row's number of each group."""
    lines = read_lines(folder / f"rollouts/{step}.jsonl")
    return sorted({(line["uid"].partition("_")[0], int(line["input"].split("row ")[1][0])) for line in lines})


class LeastSeenOddRowsFirst:
    """A curriculum, whose memory is in the checkpoint."""

    def fill(self, launcher, state):
        seen = state.get("seen", [0] * launcher.epoch_size)
        rows = launcher.draw(launcher.epoch_size)
        chosen = sorted(range(len(rows)), key=lambda index: (seen[index], index % 2 == 0))[:2]
        launcher.launch([rows[index] for index in chosen])
        seen = [count + (index in chosen) for index, count in enumerate(seen)]
        return Filled(launcher.take(2), {"curriculum/most_seen": max(seen)}, {"seen": seen})


def test_a_curriculum_chooses_the_prompts_and_resumes_to_the_same_bits(tiny_model, tmp_path):
    train(tmp_path / "whole", tiny_model(), LeastSeenOddRowsFirst(), steps=3)
    assert [[row for _, row in trained(tmp_path / "whole", step)] for step in (1, 2, 3)] == [[1, 3], [0, 2], [4, 1]]
    assert [own["curriculum/most_seen"] for own in read_metrics(tmp_path / "whole/run").values()] == [1, 1, 2]
    for steps in (2, 3):
        train(tmp_path / "resumed", tiny_model(), LeastSeenOddRowsFirst(), steps)
    assert_same_bits(tmp_path / "whole", tmp_path / "resumed")


class FirstToFinish:
    """It launches a spare group. That of step 1 is given up, and that of step 2 is left for step 3."""

    def fill(self, launcher, state):
        rows = launcher.draw(launcher.epoch_size)
        if launcher.step == 3:
            return Filled(launcher.take(1))
        launcher.launch(rows[:3])
        groups = launcher.take(1) + launcher.take(1)
        if launcher.step == 1:
            assert launcher.cancel() == rows[:1]
        else:
            self.release.touch()
        return Filled(groups)


@pytest.mark.extended
def test_a_straggler_is_given_up_or_outlives_its_batch(tiny_model, tmp_path):
    policy = FirstToFinish()
    release = policy.release = tmp_path / "release"

    async def slow_for_the_first_row(episode):
        while episode.row.extra_info["index"] == 0 and not release.exists():
            await asyncio.sleep(0.05)
        await episode.conversation().reply()

    train(tmp_path, tiny_model(), policy, steps=3, code=UserCode.given(agents={"slow": slow_for_the_first_row}))
    assert [trained(tmp_path, step) for step in (1, 2, 3)] == [
        [("1-0000001", 1), ("1-0000002", 2)],
        [("2-0000001", 1), ("2-0000002", 2)],
        [("2-0000000", 0)],
    ]


def test_a_generation_that_is_cut_and_continued_draws_the_same_tokens(tiny_model, tmp_path):
    replies = []

    def drive(trainer):
        collector = trainer.source.collector
        trainer.source.follow_actor(0)

        async def generate(prompt, count):
            return (
                await collector.engine.clients[0].generate(Request(tuple(prompt), Sampling(), count, seed=7))
            ).token_ids

        beginning = collector.supervisor.run(generate([2, 7], 5))
        replies.append(beginning + collector.supervisor.run(generate([2, 7, *beginning], 7)))
        replies.append(collector.supervisor.run(generate([2, 7], 12)))

    train(tmp_path, tiny_model(), None, steps=1, drive=drive)
    assert replies[0] == replies[1] and len(set(replies[0])) > 3
