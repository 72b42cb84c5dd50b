"""Repeats a run's step in plain torch, and compares it with the run's checkpoints."""

import pytest
import torch
from transformers import AutoModelForTokenClassification

from tests.support import plain
from tests.support.command import read_tensors
from tests.support.models import load_plain

RATE = 1e-3


class Replay:
    """One role in plain torch, started from the run's own state before the step."""

    def __init__(self, role, model, run_folder, step):
        self.role, self.model, self.after = role, model, run_folder / f"global_step_{step}" / role
        self.optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.01)
        self.weights_before = {name: tensor.detach().clone() for name, tensor in model.named_parameters()}
        self.momentum_before = {name: torch.zeros_like(tensor) for name, tensor in model.named_parameters()}
        self.losses, self.norms = [], []
        if step > 1:
            saved = read_tensors(run_folder / f"global_step_{step - 1}" / role / "optimizer")
            self.momentum_before = self._saved_momentum(saved)
            for name, parameter in model.named_parameters():
                kinds = ("step", "exp_avg", "exp_avg_sq")
                self.optimizer.state[parameter] = {kind: saved[self._key(name, kind)].clone() for kind in kinds}

    def _key(self, name, kind):
        return f"model.{name}.{kind}" if self.role == "actor" else f"{name}.{kind}"

    def _saved_momentum(self, saved):
        return {name: saved[self._key(name, "exp_avg")] for name in self.weights_before}

    def step(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.losses.append(loss.item())
        self.norms.append(torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0).item())
        self.optimizer.step()

    def assert_matches(self, metrics, kind, move_tolerance=5e-3):
        updates, parameters = len(self.losses), dict(self.model.named_parameters())
        assert metrics[f"{self.role}/loss"] == pytest.approx(sum(self.losses) / updates, rel=1e-4, abs=2e-6)
        assert metrics[f"{self.role}/grad_norm"] == pytest.approx(sum(self.norms) / updates, rel=1e-4)

        # What a step adds to AdamW's momentum is its clipped gradient times 0.1 (with several updates, a mix of them).
        def gradients(momentum):
            return {name: (momentum[name] - 0.9**updates * self.momentum_before[name]) * 10 for name in momentum}

        ours = self._saved_momentum(read_tensors(self.after / "optimizer"))
        theirs = {name: self.optimizer.state[parameter]["exp_avg"] for name, parameter in parameters.items()}
        plain.assert_tensors_agree(gradients(ours), gradients(theirs), 1e-4 if updates == 1 else 1e-3)

        def moves(weights):
            return {name: tensor.detach() - self.weights_before[name] for name, tensor in weights.items()}

        exported = dict(load_plain(self.after / "huggingface", kind).named_parameters())
        plain.assert_tensors_agree(moves(exported), moves(parameters), move_tolerance)


def models_before(step, run_folder, initial, with_critic):
    folders = [run_folder / f"global_step_{step - 1}" / role / "huggingface" for role in ("actor", "critic")]
    actor, critic = load_plain(folders[0] if step > 1 else initial), None
    if with_critic and step > 1:
        critic = load_plain(folders[1], AutoModelForTokenClassification)
    elif with_critic:
        critic = AutoModelForTokenClassification.from_pretrained(initial, num_labels=1).eval()
        critic.score.weight.data.zero_(), critic.score.bias.data.zero_()
    return actor, critic
