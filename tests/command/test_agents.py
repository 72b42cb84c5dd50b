"""Agents through the real command: exactness on several turns and outputs, and sessions that fail."""

import json

import pytest
import torch

from tests.support import plain
from tests.support.command import read_lines, read_metrics, run_command, run_warm, toy_settings
from tests.support.models import load_plain
from tests.support.replay import RATE, Replay, models_before
from trainer.tracking.dumps import read_sessions

AGENTS = '''
import asyncio, os, time
import openai
from rollout.agents import AgentResult, Trajectory
from rollout.tools import ParsedReply, ToolCall, ToolResult, function_tool, register_format

@function_tool
def echo(text: str):
    """Repeats.

    Args:
        text: What to repeat.
    """
    return ToolResult(text, reward=len(text) / 10)

@register_format("anything")
def anything(text, tools):
    return ParsedReply("", [ToolCall("echo", {"text": text[:3]})])

class Summariser:
    def __init__(self, outputs):
        self.outputs = outputs

    async def run(self, episode):
        chat = episode.conversation()
        await chat.reply(max_tokens=5)
        chat.trajectory.add_turn_reward(0.7)
        await chat.reply({"role": "user", "content": "more"}, max_tokens=4)
        for number in range(episode.id.session_id * self.outputs):
            await episode.generate(Trajectory([*chat.trajectory.ids, 5 + number]), max_tokens=3)
        extras = {"outputs": len(episode.trajectories)}
        return AgentResult(stop_reason="env_done", metadata={"reward_extra_info": extras})

def chatter(episode):
    client, messages = openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key), episode.row.messages
    for _ in range(2):
        reply = client.chat.completions.create(model="m", messages=messages, max_tokens=6, stop="e").choices[0].message
        messages += [reply, {"role": "user", "content": "and"}]
    return {"score": len(reply.content), "stop_reason": "completed"}

async def faulty(episode):
    await episode.conversation().reply(max_tokens=3)
    match episode.row.columns["fault"]:
        case "raise": raise KeyError(f"boom {episode.id}")
        case "hang": await asyncio.sleep(600)
        case "block": time.sleep(600)
        case "exit": os._exit(1)
        case "discard": return []
    return episode.id.session_id
'''
REGISTRY = [
    {"name": "summariser", "_target_": "agents.Summariser", "outputs": 5},
    {"name": "chatter", "_target_": "agents.chatter"},
    {"name": "faulty", "_target_": "agents.faulty"},
]
GAMMA, LAM, TEMPERATURE = 0.9, 0.8, 0.8


def agent_settings(folder, model, rows):
    settings = toy_settings(folder, model, len(rows))
    (folder / "agents.py").write_text(AGENTS)
    (folder / "agents.yaml").write_text(json.dumps(REGISTRY))
    lines = [line | own for line, own in zip(read_lines(folder / "train.jsonl"), rows, strict=True)]
    (folder / "train.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return settings | {
        "rollout.agent.agent_loop_config_path": "agents.yaml",
        "data.max_response_length": 120,
        "data.shuffle": False,
        "trainer.total_training_steps": 1,
    }


@pytest.mark.parametrize(
    ("estimator", "architecture"),
    [
        pytest.param("gae", "llama", marks=pytest.mark.slow),
        ("grpo", "qwen2"),  # It has spare ids.
        pytest.param("grpo", "qwen3_5", marks=pytest.mark.slow),  # It keeps states between turns.
    ],
)
def test_a_step_on_turns_and_outputs_equals_the_plain_unshared_computation(
    estimator, architecture, tiny_model, tmp_path
):
    names = ["summariser", "tool_agent", "chatter", None, "tool_agent"]
    model, is_ppo = tiny_model(architecture), estimator == "gae"
    settings = agent_settings(tmp_path, model, [{"agent_name": name} for name in names])
    settings |= {
        "rollout.multi_turn": "{function_tool_path:agents.py,format:anything,max_assistant_turns:3}",
        "rollout.temperature": TEMPERATURE,
        "algorithm.adv_estimator": estimator,
        "actor.optim.lr": RATE,
        "actor.entropy_coeff": 0.02,
        "actor.checkpoint.save_contents": "[model,optimizer,extra,hf_model]",
        "trainer.save_freq": 1,
    }
    if is_ppo:
        settings |= {
            "rollout.agent.turn_rewards": "token",
            "rollout.agent.num_workers": 2,
            "trainer.n_gpus_per_node": 2,
            "algorithm.gamma": GAMMA,
            "algorithm.lam": LAM,
            "critic.optim.lr": RATE,
            "critic.checkpoint.save_contents": "[model,optimizer,extra,hf_model]",
        }
    else:
        settings |= {
            "rollout.agent.turn_rewards": "score",
            "rollout.agent.max_concurrent_sessions": 4,
            "rollout.top_p": 0.7,
            "rollout.replay_top_p": True,
            "data.val_files": "train.jsonl",
        }
    run_warm(tmp_path, settings)
    sessions, metrics = read_sessions(tmp_path / "rollouts/1.jsonl"), read_metrics(tmp_path / "run")
    lines = [line for outputs in sessions.values() for line in outputs]
    assert [len(outputs) for outputs in sessions.values()] == [1, 6, 11, *[1] * 12]
    assert all([line["is_final"] for line in own] == [False] * (len(own) - 1) + [True] for own in sessions.values())
    assert metrics[1]["rollout/num_turn/max"] == 12 and metrics[1]["rollout/stop_reason/env_done/count"] == 3
    assert any(0 in line["response_mask"] and "tool" in line["output"] for line in lines)
    if not is_ppo:
        assert (
            metrics[0]["val-aux/toy/outputs/mean@1"] == 1 and metrics[0]["eval/toy/stop_reason/env_done/ratio"] == 0.2
        )

    batch = plain.Padded.of(*([line[key] for line in lines] for key in ("prompt_ids", "response_ids", "response_mask")))
    mask, (actor, critic) = batch.mask > 0, models_before(1, tmp_path / "run", model, is_ppo)
    kept = [ids for line in lines for ids in line["top_p_sets"] or () if ids]
    log_probs, entropy = plain.log_probs_and_entropy(actor, batch, TEMPERATURE, kept)
    sampled = [
        value
        for line in lines
        for value, own in zip(line["rollout_log_probs"], line["response_mask"], strict=True)
        if own
    ]
    torch.testing.assert_close(torch.tensor(sampled), log_probs[mask].detach(), atol=1e-4, rtol=0)
    assert metrics[1]["training/rollout_probs_diff_max"] < 1e-4 and bool(kept) != is_ppo

    # One row per session, of its outputs' actions in order.
    counts = [sum(sum(line["response_mask"]) for line in own) for own in sessions.values()]
    acted, scores = (
        torch.arange(max(counts)) < torch.tensor(counts)[:, None],
        [own[-1]["score"] for own in sessions.values()],
    )
    advantages = torch.zeros_like(batch.mask)
    if is_ppo:
        placed = [
            dict(line["turn_rewards_at"]).get(at, 0.0)
            for line in lines
            for at, own in enumerate(line["response_mask"])
            if own
        ]
        rewards = torch.zeros(acted.shape).masked_scatter(acted, torch.tensor(placed))
        assert rewards[:3].sum(1).tolist() == pytest.approx([0.7] * 3)
        rewards += plain.last_token_rewards(torch.tensor(scores) - rewards.sum(1), acted.float())
        by_session, returns = plain.gae(rewards, torch.zeros_like(rewards), acted.float(), GAMMA, LAM)
        values, targets = (
            plain.values_of(critic, batch),
            torch.zeros_like(batch.mask).masked_scatter(mask, returns[acted]),
        )
        replay = Replay("critic", critic, tmp_path / "run", 1)
        replay.step(plain.aggregate(plain.value_losses(values, values.detach(), targets), batch.mask))
        replay.assert_matches(metrics[1], type(critic))
    else:
        by_session = torch.tensor(plain.grpo(scores, [session.uid for session in sessions]))[:, None] * acted
        assert lines[0]["score"] == pytest.approx(
            lines[0]["turn_rewards"] + sum(c in "aeiou" for c in lines[0]["output"]) - 0.1 * len(lines[0]["output"]),
            abs=1e-5,
        )
    advantages[mask] = by_session[acted]
    replay = Replay("actor", actor, tmp_path / "run", 1)
    replay.step(
        plain.aggregate(plain.policy_losses(log_probs, log_probs.detach(), advantages) - 0.02 * entropy, batch.mask)
    )
    # AdamW's first step is the gradient's sign, which rounding decides for an entry near zero. One moves a tensor 5%.
    replay.assert_matches(metrics[1], type(load_plain(model)), 0.1 if architecture == "qwen3_5" else 5e-3)


def faulty_settings(folder, model, faults):
    settings = agent_settings(folder, model, [{"fault": fault} for fault in faults])
    del settings["reward.custom_reward_function.path"]
    return settings | {"rollout.agent.default_agent_loop": "faulty", "rollout.n": 2, "algorithm.adv_estimator": "grpo"}


@pytest.mark.extended
def test_sessions_that_raise_hang_or_block_are_named_and_the_step_goes_on_until_too_many_do(tiny_model, tmp_path):
    settings = faulty_settings(
        tmp_path,
        tiny_model(),
        ["none", "raise", "hang", "block", "discard", "none"] + ["discard"] * 6 + ["raise"] * 5 + ["hang"],
    )
    settings |= {"rollout.agent.session_timeout": 6, "data.train_batch_size": 6, "trainer.total_training_steps": 3}
    finished = run_command(tmp_path, settings, check=False)
    finished.assert_refused(
        "6 of 12 sessions failed", "line 3", "The commonest error, 10 times", "KeyError", "max_failure_ratio=0.5"
    )
    lines, metrics = read_lines(tmp_path / "rollouts/1.jsonl"), read_metrics(tmp_path / "run")
    assert [line["score"] for line in lines] == [0, 1, *[None] * 8, 0, 1]
    for line, error in zip(
        lines[2:8:2], ['agents.py", line', "did not end within", "blocked its process"], strict=True
    ):
        assert error in line["error"]
    reasons = [
        metrics[1][f"rollout/stop_reason/{reason}/count"]
        for reason in ("unknown", "env_error", "discarded_by_pipeline")
    ]
    assert reasons == [4, 6, 2] and metrics[1]["rollout/failed/count"] == 6 and metrics[1]["actor/grad_norm"] > 0
    assert metrics[2]["actor/skipped_updates"] == 1
    assert [path.name for path in tmp_path.glob("run/global_step_*")] == ["global_step_2"]


@pytest.mark.slow
def test_a_session_that_ends_its_process_does_not_take_the_others_with_it(tiny_model, tmp_path):
    run_command(tmp_path, faulty_settings(tmp_path, tiny_model(), ["none", "exit", "none"]))
    lines = read_lines(tmp_path / "rollouts/1.jsonl")
    assert [line["score"] for line in lines] == [0, 1, None, None, 0, 1] and "lost its process" in lines[2]["error"]
