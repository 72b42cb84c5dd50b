"""A batch source is one class, written here with no change to Lockstep."""

import numpy as np
import pytest
import torch

from configs.user_code import UserCode
from reward.score import Score
from rollout.trajectory import Session, SessionId, Trajectory
from tests.support import plain
from tests.support.command import read_lines, read_metrics, read_tensors, toy_settings
from tests.support.models import load_plain
from tests.support.sessions import config_with
from trainer.collection.scored import ScoredSession
from trainer.collection.source import Batch, SourceState
from trainer.run import entry
from trainer.run.launch import launch
from trainer.run.stopping import Stop
from trainer.step_log import StepLog


class Dialogues:
    """Each row's ground truth is the reply to learn. There is no engine, agent or scorer."""

    def __init__(self, prompts, renderer):
        self.prompts, self.renderer = prompts, renderer

    @property
    def state(self):
        return SourceState(self.prompts.position)

    def next_batch(self, step):
        sessions = []
        for place, row in enumerate(self.prompts.draw(len(self.prompts))):
            reply = self.renderer.tokenizer.encode(row.ground_truth, add_special_tokens=False)
            session = Session(SessionId(f"{step}-{place}", 0), [Trajectory(self.renderer.ids(row), reply)], {})
            sessions.append(ScoredSession(row, session, Score(1.0)))
        return Batch(sessions, StepLog(step))

    def follow_actor(self, step):
        return StepLog(step)

    def abandon(self):
        pass


def start_dialogues(attempt):
    attempt.begin()
    return Dialogues(attempt.prompts, attempt.run.inputs.renderer), attempt.load_roles()


def test_training_from_dialogues_is_the_plain_cross_entropy(tiny_model, tmp_path):
    code = UserCode.given(estimator=lambda rewards, config: np.ones(len(rewards.rewards)))
    settings = toy_settings(tmp_path, tiny_model()) | code.settings() | {"actor.policy_loss.loss_mode": "gpg"}
    settings |= {"trainer.total_training_steps": 1, "trainer.save_freq": 1, "actor.optim.clip_grad": 1e9}
    launch(config_with(settings), code, Stop(), lodging=entry._warm[0], start_source=start_dialogues)

    lines = read_lines(tmp_path / "rollouts/1.jsonl")
    assert sorted(line["output"] for line in lines) == ["0", "2", "3", "4", "flat"]
    model = load_plain(tiny_model())
    batch = plain.Padded.of([line["prompt_ids"] for line in lines], [line["response_ids"] for line in lines])
    loss = plain.aggregate(-plain.log_probs_and_entropy(model, batch)[0], batch.mask)
    loss.backward()
    metrics = read_metrics(tmp_path / "run")[1]
    assert metrics["actor/loss"] == pytest.approx(loss.item(), rel=1e-5) and "timing_s/gen" not in metrics
    moments = read_tensors(tmp_path / "run/global_step_1/actor/optimizer")
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(10 * moments[f"model.{name}.exp_avg"], parameter.grad, rtol=1e-3, atol=1e-6)
