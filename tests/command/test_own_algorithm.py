"""The examples, a reference that only a parameter asks for, traceable dumps and the breakdowns, through the command."""

import json
import statistics

import pytest
import torch

from tests.support import plain
from tests.support.command import read_lines, read_metrics, run_warm, toy_settings, write_rows
from tests.support.manual import ROOT
from tests.support.models import load_plain
from tests.support.replay import RATE, Replay, models_before
from trainer.tracking.restoring import restore

TOOLS = '''
from rollout.tools import ParsedReply, ToolCall, ToolResult, function_tool, register_format

@function_tool
def echo(text: str):
    """Repeats.

    Args:
        text: What to repeat.
    """
    return ToolResult(text, reward=sum(map(ord, text)) % 5 / 5)

@register_format("anything")
def anything(text, tools):
    return ParsedReply("", [ToolCall("echo", {"text": text[:3]})])
'''
ANCHORED = f"""
import runpy

turn_credit = runpy.run_path("{ROOT}/examples/turn_credit.py")["turn_credit"]

def anchored(sessions, config, turns, old_log_probs, ref_log_probs, step, beta):
    return turn_credit(sessions, config, turns) - beta * step * (old_log_probs - ref_log_probs)
"""


def own_settings(folder, model):
    (folder / "tools.py").write_text(TOOLS)
    (folder / "mine.py").write_text(ANCHORED)
    files = [write_rows(folder / f"{name}.jsonl", 2, source=name) for name in ("one", "two")]
    return toy_settings(folder, model, rows=4) | {
        "data.train_files": f"[{files[0]},{files[1]}]",
        "algorithm.adv_estimator": "mine.py:anchored",
        "algorithm.estimator_kwargs.beta": 0.5,
        "actor.policy_loss.loss_mode": f"{ROOT}/examples/high_entropy.py:high_entropy",
        "actor.extra_terms": f"[{ROOT}/examples/self_imitation.py:SelfImitation]",
        "actor.loss_kwargs": "{share:0.25,imitation_coef:0.05}",
        "ref.log_prob_max_token_len_per_gpu": 300,
    }


def plain_turn_credit(lines):
    """Per line and token."""
    returns = []
    for line in lines:
        mask = line["response_mask"]
        ends = [place for place, own in enumerate(mask) if own and not [*mask, 0][place + 1]]
        rewards = [dict(line["turn_rewards_at"]).get(end, 0.0) for end in ends]
        rewards[-1] += line["score"] - sum(rewards)
        returns.append([sum(0.9**gap * each for gap, each in enumerate(rewards[first:])) for first in range(3)])
    for number, line in enumerate(lines):
        group = returns[number // 3 * 3 :][:3]
        turn, own = -1, []
        for before, now in zip([0, *line["response_mask"]], line["response_mask"], strict=False):
            turn += now > before
            own += [returns[number][turn] - statistics.mean(peer[turn] for peer in group)] * now
        yield own


@pytest.mark.extended
def test_a_step_with_the_examples_equals_plain_code_and_can_be_traced(tiny_model, tmp_path):
    settings = own_settings(tmp_path, tiny_model()) | {
        "rollout.multi_turn": "{enable:true,function_tool_path:tools.py,format:anything,max_assistant_turns:3}",
        "rollout.agent.default_agent_loop": "tool_agent",
        "rollout.agent.turn_rewards": "token",
        "data.max_response_length": 120,
        "actor.optim.lr": RATE,
        "actor.ppo_micro_batch_size_per_gpu": 2,
        "actor.checkpoint.save_contents": "[model,optimizer,extra,hf_model]",
        "trainer.save_freq": 1,
        "trainer.total_training_steps": 2,
    }
    assert "No effect" not in run_warm(tmp_path, settings).output
    lines, metrics = read_lines(tmp_path / "rollouts/2.jsonl"), read_metrics(tmp_path / "run")[2]

    batch = plain.Padded.of(
        *([line[name] for line in lines] for name in ("prompt_ids", "response_ids", "response_mask"))
    )
    is_action = batch.mask > 0
    actor = Replay("actor", models_before(2, tmp_path / "run", tiny_model(), False)[0], tmp_path / "run", 2)
    log_probs, entropy = plain.log_probs_and_entropy(actor.model, batch)
    drift = (log_probs - plain.log_probs_and_entropy(load_plain(tiny_model()), batch)[0]).detach()
    advantages = -0.5 * 2 * drift
    advantages[is_action] += torch.tensor([value for own in plain_turn_credit(lines) for value in own])
    assert drift[is_action].abs().mean() > 1e-2
    chosen = batch.mask * (entropy >= entropy[is_action].quantile(0.75) - 1e-5)
    loss = plain.aggregate(plain.policy_losses(log_probs, log_probs.detach(), advantages), chosen)
    actor.step(loss + 0.05 * plain.aggregate(-log_probs, batch.mask * (advantages > 0)))
    actor.assert_matches(metrics, type(actor.model))

    for line, own, mask in zip(lines, advantages, is_action, strict=True):
        file, _, number = line["row"].rpartition(", line ")
        assert read_lines(file)[int(number) - 1]["prompt"] == line["prompt"] and line["data_source"] in file
        assert line["advantage"] == pytest.approx(own[mask].mean().item(), abs=1e-4)
        assert (line["sampled_tokens"], line["response_tokens"]) == (mask.sum(), len(line["response_ids"]))
    assert [each.row.key for each in restore(tmp_path / "rollouts/2.jsonl").sessions] == [
        line["row_key"] for line in lines
    ]
    replies = sum(message["role"] == "tool" for line in lines for message in line["messages"])
    assert metrics["tool/echo/calls"] == sum(len(line["session"]["tool_calls"]) for line in lines) >= replies > 0
    for source in ("one", "two"):
        scores = [line["score"] for line in lines if line["data_source"] == source]
        assert metrics[f"data_source/{source}/score/mean"] == pytest.approx(statistics.mean(scores))
    stored = json.loads((tmp_path / "run/run.json").read_text())["config"]
    assert stored["algorithm"]["estimator_kwargs"] == {"beta": 0.5}

    changed = run_warm(tmp_path, settings | {"algorithm.estimator_kwargs.beta": 0.1}, check=False)
    changed.assert_refused("algorithm.estimator_kwargs.beta: 0.5 -> 0.1")


def test_the_dry_run_plans_the_reference_and_names_keys_without_a_reader(tiny_model, tmp_path):
    settings = own_settings(tmp_path, tiny_model()) | {"trainer.dry_run": True, "reward.trial_rows": 0}
    assert "reference" in run_warm(tmp_path, settings).output
    built_in = run_warm(tmp_path, settings | {"algorithm.adv_estimator": "grpo"}).output
    assert "reference" not in built_in.replace(str(tmp_path), "")
    assert "No effect, because the estimator is grpo: algorithm.estimator_kwargs" in built_in
    misspelt = settings | {"actor.loss_kwargs": "{shar:0.1}", "algorithm.estimator_kwargs.gamma": 1}
    run_warm(tmp_path, misspelt, check=False).assert_refused("Did you mean share?", "estimator_kwargs.gamma is no")
