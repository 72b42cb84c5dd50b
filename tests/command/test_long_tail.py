"""Deferred and continued stragglers, through the real command."""

import itertools
import os
import signal
import sys
from collections import Counter

import pytest
import torch

from tests.support import plain
from tests.support.command import (
    assert_same_bits,
    read_lines,
    read_metrics,
    read_tensors,
    run_command,
    run_warm,
    start_command,
    toy_settings,
)
from tests.support.manual import ROOT
from tests.support.models import load_plain, tiny_tokenizer

ROWS, BATCH, LIMIT = 12, 3, 80
MODES = ["defer", "partial"]
slow = pytest.mark.slow


def settings_for(folder, model, mode, steps=4, **others):
    folder.mkdir(exist_ok=True)
    own = {
        "rollout.long_tail.mode": mode,
        "algorithm.adv_estimator": "grpo",
        "actor.optim.lr": 3e-3,
        "data.train_batch_size": BATCH,
        "data.max_response_length": LIMIT,
        "trainer.total_training_steps": steps,
        "trainer.total_epochs": 2,
        "trainer.save_freq": None,
    }
    if mode == "defer":
        own["rollout.long_tail.extra_ratio"] = 0.6
    return toy_settings(folder, model, ROWS) | own | {key.replace("__", "."): value for key, value in others.items()}


def lines_of(folder, steps):
    return [line for step in steps for line in read_lines(folder / f"rollouts/{step}.jsonl")]


def total(folder, name):
    return sum(step.get(name, 0) for step in read_metrics(folder / "run").values())


def test_defer_trains_each_prompt_once_on_fresh_samples_and_resumes_to_the_same_bits(tiny_model, tmp_path):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    run_warm(whole, settings_for(whole, tiny_model(), "defer", 5))
    assert Counter(line["row"] for line in lines_of(whole, (1, 2, 3, 4))) == {
        f"{whole}/train.jsonl, line {number + 1}": 3 for number in range(ROWS)
    }
    metrics = read_metrics(whole / "run")
    assert [step["rollout/long_tail/deferred_groups"] for step in metrics.values()] == [2, 2, 0, 0, 2]
    assert all(step["training/rollout_probs_diff_max"] < 1e-5 for step in metrics.values())
    assert metrics[1]["rollout/long_tail/discarded_tokens"] > 0 == metrics[3]["rollout/long_tail/discarded_tokens"]
    assert all(line["stop_reason"] != "finish_abort" for line in lines_of(whole, metrics))
    for steps in (2, 5):
        run_warm(resumed, settings_for(resumed, tiny_model(), "defer", steps))
    assert_same_bits(whole, resumed)


def test_partial_keeps_each_tokens_log_prob_and_version_and_resumes_to_the_same_bits(tiny_model, tmp_path):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    exporting = {"trainer.save_freq": 1, "actor.checkpoint.save_contents": "[model,optimizer,extra,hf_model]"}
    run_warm(whole, settings_for(whole, tiny_model(), "partial") | exporting)
    models = [load_plain(tiny_model())]
    models += [load_plain(whole / f"run/global_step_{step}/actor/huggingface") for step in (1, 2, 3)]
    for step, metrics in read_metrics(whole / "run").items():
        lines = lines_of(whole, [step])
        for line in lines:
            batch = plain.Padded.of([line["prompt_ids"]], [line["response_ids"]])
            by_version = [plain.log_probs_and_entropy(model, batch)[0][batch.mask > 0] for model in models]
            expected = [by_version[version][place].item() for place, version in enumerate(line["weight_versions"])]
            assert line["rollout_log_probs"] == pytest.approx(expected, abs=1e-4)
            assert line["weight_versions"] == sorted(line["weight_versions"]) and len(expected) <= LIMIT
        oldest = min(line["weight_versions"][0] for line in lines)
        assert metrics["training/off_policy/trajectory_staleness_worst/max"] == step - 1 - oldest
        spans = [line["weight_versions"][-1] - line["weight_versions"][0] + 1 for line in lines]
        assert metrics["training/off_policy/trajectory_spans/max"] == max(spans)
    assert any(len(set(line["weight_versions"])) > 1 for line in lines_of(whole, (2, 3, 4)))
    assert total(whole, "rollout/long_tail/discarded_tokens") == 0

    for steps in (2, 4):
        run_warm(resumed, settings_for(resumed, tiny_model(), "partial", steps))
    assert_same_bits(whole, resumed)


@slow
def test_the_update_weighs_stale_tokens_as_plain_code_does(tiny_model, tmp_path):
    own = {"trainer.save_freq": 1, "actor.checkpoint.save_contents": "[model,optimizer,extra,hf_model]"}
    run_warm(tmp_path, settings_for(tmp_path, tiny_model(), "partial", 2) | own | {"actor.optim.clip_grad": 1e9})
    lines = lines_of(tmp_path, [2])
    model = load_plain(tmp_path / "run/global_step_1/actor/huggingface")
    advantages = plain.grpo([line["score"] for line in lines], [line["uid"].rsplit("_", 2)[0] for line in lines])
    loss, weights = 0, []
    for line, advantage in zip(lines, advantages, strict=True):
        batch = plain.Padded.of([line["prompt_ids"]], [line["response_ids"]])
        log_probs = plain.log_probs_and_entropy(model, batch)[0][batch.mask > 0]
        weights.append((log_probs.detach() - torch.tensor(line["rollout_log_probs"])).exp().clamp(max=2))
        loss -= (advantage * weights[-1] * log_probs).sum()
    (loss / sum(map(len, weights))).backward()
    assert (torch.cat(weights) - 1).abs().max() > 0.05
    first, second = (read_tensors(tmp_path / f"run/global_step_{step}/actor/optimizer") for step in (1, 2))
    ours = {name[6:-8]: (second[name] - 0.9 * first[name]) * 10 for name in second if name.endswith(".exp_avg")}
    plain.assert_tensors_agree(ours, {name: each.grad for name, each in model.named_parameters()}, 1e-3)


def by_row(folder, steps):
    return {(line["row_key"], line["uid"][-3:]): line["response_ids"] for line in lines_of(folder, steps)}


@slow
@pytest.mark.parametrize("crowding", [{}, {"rollout.max_num_seqs": 4, "trainer.n_gpus_per_node": 2}], ids=str)
def test_at_rate_zero_a_continued_response_is_the_uninterrupted_one(crowding, tiny_model, tmp_path):
    """The first step of `wait` has the seeds of the groups that the first step of `partial` launches."""
    still = {"actor.optim.lr": 0, "data.shuffle": False, "trainer.total_epochs": 1, "trainer.save_freq": -1}
    waiting, cutting = tmp_path / "wait", tmp_path / "partial"
    run_warm(waiting, settings_for(waiting, tiny_model(), "wait", 1) | still | {"data.train_batch_size": ROWS})
    run_warm(
        cutting, settings_for(cutting, tiny_model(), "partial", rollout__long_tail__extra_ratio=3) | still | crowding
    )
    assert by_row(cutting, (1, 2, 3, 4)) == by_row(waiting, [1]) and len(by_row(waiting, [1])) == 3 * ROWS
    longest = max(map(len, by_row(waiting, [1]).values()))
    assert total(waiting, "rollout/decoding_steps") == longest


@slow
def test_the_order_of_a_crowded_batch_changes_no_token_and_repeats_to_the_bit(tiny_model, tmp_path):
    """Its second step sends scouts, and its third knows the lengths."""
    roomy = {"data.train_batch_size": 6, "data.max_prompt_length": 30, "actor.optim.lr": 0}
    crowded = roomy | {"rollout.max_num_seqs": 7}
    for name, own in [("roomy", roomy), ("crowded", crowded), ("again", crowded)]:
        run_warm(tmp_path / name, settings_for(tmp_path / name, tiny_model(), "wait", 3) | own)
    assert all(by_row(tmp_path / "crowded", [step]) == by_row(tmp_path / "roomy", [step]) for step in (1, 2, 3))
    assert_same_bits(tmp_path / "crowded", tmp_path / "again")


@slow
@pytest.mark.parametrize("mode", MODES)
def test_a_killed_run_on_two_replicas_resumes_to_the_same_bits(mode, tiny_model, tmp_path):
    own = {"trainer.n_gpus_per_node": 2, "rollout.max_num_seqs": 5, "trainer.save_freq": 1, "trainer.test_freq": 2}
    own |= {"algorithm.filter_groups.enable": True, "rollout.agent.num_workers": 2}
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    settings = {each: settings_for(each, tiny_model(), mode, 6) | own for each in (whole, killed)}
    for folder in settings:
        settings[folder]["data.val_files"] = folder / "train.jsonl"
    run_command(whole, settings[whole])
    with start_command(killed, settings[killed]) as running:
        running.wait_for(r"Saved \S+global_step_2")
        os.killpg(running.process.pid, signal.SIGKILL)
        running.finish(check=False)
    assert "Resumed from" in run_command(killed, settings[killed]).output
    assert_same_bits(whole, killed)


@slow
@pytest.mark.parametrize(("before", "after"), [("partial", "wait"), ("defer", "partial"), ("partial", "defer")])
def test_a_resume_in_another_mode_loses_no_prompt(before, after, tiny_model, tmp_path):
    run_warm(tmp_path, settings_for(tmp_path, tiny_model(), before, 1))
    run_warm(tmp_path, settings_for(tmp_path, tiny_model(), after, 99, trainer__total_epochs=1))
    assert list(read_metrics(tmp_path / "run")) == [1, 2, 3, 4]
    assert len({line["row"] for line in lines_of(tmp_path, (1, 2, 3, 4))}) == ROWS


@slow
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("qwen3_moe", {"actor.router_replay.mode": "R3", "rollout.top_p": 0.95, "rollout.replay_top_p": True}),
        ("qwen3_5", {"algorithm.adv_estimator": "gae", "model.lora_rank": 4}),
        ("llama", {"algorithm.adv_estimator": "remax", "algorithm.curriculum.enable": True}),
        ("llama", {"rollout.enable_resource_pool": True, "rollout.nnodes": 1, "rollout.n_gpus_per_node": 1}),
        (
            "bloom",
            {"rollout.long_tail.max_off_policy_threshold": 2, "rollout.long_tail.max_off_policy_strategy": "drop"},
        ),
    ],
    ids=str,
)
def test_partial_resumes_exactly_with_other_features(model, settings, tiny_model, tmp_path):
    for name, stops in [("whole", [5]), ("resumed", [2, 5])]:
        for steps in stops:
            run_warm(tmp_path / name, settings_for(tmp_path / name, tiny_model(model), "partial", steps) | settings)
    assert_same_bits(tmp_path / "whole", tmp_path / "resumed")
    assert total(tmp_path / "whole", "training/off_policy/trajectory_staleness_worst/max") > 0


@slow
@pytest.mark.parametrize("mode", MODES)
def test_a_reward_model_on_the_same_devices_scores_while_stragglers_rest(mode, tiny_model, reward_model, tmp_path):
    settings = settings_for(tmp_path, tiny_model(), mode)
    del settings["reward.custom_reward_function.path"]
    model = {"enable": True, "model_path": reward_model("decoder"), "truncation": "left"}
    run_warm(tmp_path, settings | {f"reward.reward_model.{key}": value for key, value in model.items()})
    lines = lines_of(tmp_path, (1, 2, 3, 4))
    assert len({line["score"] for line in lines}) > ROWS and "finish_abort" not in {
        line["stop_reason"] for line in lines
    }


def test_an_epoch_that_is_too_small_is_refused_by_the_dry_run(tiny_model, tmp_path):
    settings = settings_for(tmp_path, tiny_model(), "defer", data__train_batch_size=7, trainer__dry_run=True)
    run_warm(tmp_path, settings, check=False).assert_refused("launches 12 prompts for a batch of 7", "extra_ratio")


# The first row's sessions generate until step 3, so they are paused twice. Each call leaves a line.
AGENT = """
import asyncio, pathlib
from rollout.tools import ToolCall, function_tool

FOLDER = pathlib.Path(__file__).parent

@function_tool
def note(text: str):
    '''Notes.

    Args:
        text: What.
    '''
    with (FOLDER / "calls").open("a") as file:
        print(text, file=file)
    return "ok"

async def agent(episode):
    is_long = episode.row.extra_info["index"] == 0 and not episode.validating
    chat = episode.conversation()
    for turn in range(1000):
        reply = await chat.reply(*[{"role": "user", "content": "a"}] * bool(turn), max_tokens=40 if is_long else 4)
        assert reply.finish_reason == "length" and reply.tokens in (4, 40)
        if not episode.validating:
            await episode.tools.run(ToolCall("note", {"text": f"{episode.id} {turn}"}))
        if not is_long or (FOLDER / "rollouts/2.jsonl").exists():
            return
        if turn > 40:
            await asyncio.sleep(0.3)
"""


def agent_settings(folder, model, mode, **others):
    settings = settings_for(folder, model, mode, **others)
    (folder / "my_agent.py").write_text(AGENT)
    (folder / "agents.yaml").write_text("- {name: mine, _target_: my_agent.agent}")
    return settings | {
        "rollout.agent.agent_loop_config_path": folder / "agents.yaml",
        "rollout.agent.default_agent_loop": "mine",
        "rollout.multi_turn.function_tool_path": folder / "my_agent.py",
        "rollout.ignore_eos": True,
        "data.shuffle": False,
        "data.max_response_length": 3900,
        "data.val_files": folder / "train.jsonl",
        "trainer.test_freq": 1,
        "trainer.val_before_train": False,
        "trainer.total_epochs": 1,
        "trainer.max_restarts": 0,
    }


def assert_the_agent_saw_no_pause(folder, mode):
    lines = lines_of(folder, (1, 2, 3, 4))
    assert len({line["row"] for line in lines}) == ROWS and not any(line["error"] for line in lines)
    assert max(Counter((folder / "calls").read_text().splitlines()).values()) == 1
    long = [line for line in lines if line["row"].endswith("line 1")]
    assert {line["step"] for line in long} <= {3, 4}
    if mode == "partial":
        assert all({0, 1} <= set(line["weight_versions"]) for line in long)
        assert total(folder, "training/off_policy/trajectory_spans/max") > 4
    else:
        assert total(folder, "rollout/long_tail/discarded_tokens") > 0


@pytest.mark.parametrize(
    "mode", [pytest.param("defer", marks=slow), pytest.param("partial", marks=pytest.mark.extended)]
)
def test_an_agent_never_sees_the_pause_and_no_call_is_repeated(mode, tiny_model, tmp_path):
    run_warm(tmp_path, agent_settings(tmp_path, tiny_model("served"), mode))
    assert_the_agent_saw_no_pause(tmp_path, mode)


STREAMING_AGENT = """
import pathlib, time
import anthropic

def agent(episode):
    is_long = episode.row.extra_info["index"] == 0
    client, messages = anthropic.Anthropic(base_url=episode.anthropic_base_url, api_key=episode.api_key), []
    turns = []
    while not turns or (is_long and not (pathlib.Path(__file__).parent / "rollouts/1.jsonl").exists()):
        messages.append({"role": "user", "content": "a"})
        with client.messages.stream(model="m", messages=messages, max_tokens=1200 if is_long else 4) as stream:
            turns.append(list(stream.text_stream))
        messages.append({"role": "assistant", "content": "".join(turns[-1])})
    return {"metadata": {"turns": turns}}
"""


@slow
@pytest.mark.parametrize(
    "engine", ["embedded", *(pytest.param(name, marks=pytest.mark.engine) for name in ("vllm", "sglang"))]
)
def test_a_stream_is_paused_and_goes_on_under_newer_weights(engine, server_python, tiny_model, tmp_path):
    settings = agent_settings(tmp_path, tiny_model("served"), "partial")
    (tmp_path / "my_agent.py").write_text(STREAMING_AGENT)
    for key in ("rollout.multi_turn.function_tool_path", "data.val_files", "trainer.test_freq"):
        del settings[key]
    if engine != "embedded":
        settings |= {"rollout.name": engine, "rollout.server_python": server_python(engine)}
    run_command(tmp_path, settings)
    lines = lines_of(tmp_path, (1, 2, 3, 4))
    assert not any(line["error"] for line in lines)
    tokenizer = tiny_tokenizer()
    spans = []
    for line in (line for line in lines if line["row"].endswith("line 1")):
        tokens = zip(line["response_mask"], line["response_ids"], line["weight_versions"], strict=True)
        turns = [list(run) for is_sampled, run in itertools.groupby(tokens, lambda each: each[0]) if is_sampled]
        for turn, deltas in zip(turns, line["metadata"]["turns"], strict=True):
            _, ids, versions = zip(*turn, strict=True)
            assert "".join(deltas) == tokenizer.decode(ids, skip_special_tokens=True) and len(deltas) > 2
            spans.append(len(set(versions)))
    assert max(spans) > 1, "no stream met a pause"


@pytest.mark.engine
@pytest.mark.parametrize(
    ("engine", "mode", "has_agent"),
    [
        ("vllm", "partial", False),
        *(pytest.param("sglang", mode, False, marks=slow) for mode in MODES),
        pytest.param("vllm", "defer", False, marks=slow),
        *(pytest.param(engine, "partial", True, marks=slow) for engine in ("vllm", "sglang")),
    ],
)
def test_on_a_server(engine, mode, has_agent, server_python, tiny_model, tmp_path):
    server = {"rollout.name": engine, "rollout.server_python": server_python(engine), "trainer.max_restarts": 0}
    make = agent_settings if has_agent else settings_for
    longer = {} if has_agent else {"data.max_response_length": 400, "trainer.total_epochs": 1}
    run_command(tmp_path, make(tmp_path, tiny_model("served"), mode) | server | longer | {"actor.optim.lr": 0})
    lines = lines_of(tmp_path, (1, 2, 3, 4))
    assert len({line["row"] for line in lines}) == ROWS and "finish_abort" not in {
        line["stop_reason"] for line in lines
    }
    assert all(step["training/rollout_probs_diff_max"] < 1e-3 for step in read_metrics(tmp_path / "run").values())
    if has_agent:
        assert_the_agent_saw_no_pause(tmp_path, mode)
    elif mode == "partial":
        assert any(len(set(line["weight_versions"])) > 1 for line in lines)
    else:
        assert total(tmp_path, "rollout/long_tail/discarded_tokens") > 0


@slow
def test_the_benchmarks_modes_take_fewer_decoding_steps(tmp_path):
    """Steps are counted, not timed. The mean of its log-normal lengths, within their limit, is 105."""
    options = {"python": ROOT / "scripts/benchmark", "launcher": ["tail"], "PYTHON": sys.executable}
    output = run_command(tmp_path, {}, "--folder", tmp_path, **options).output
    rows = {line.split()[1]: line.split(" | ") for line in output.splitlines() if line.startswith("| ")}
    assert float(rows["defer"][2]) >= 1.5 and float(rows["partial"][2]) >= 3
    lengths = {mode: float(rows[mode][5].split()[0]) for mode in ("wait", *MODES)}
    assert lengths["defer"] < 95 < min(lengths["wait"], lengths["partial"]) and lengths["wait"] < 115


@pytest.mark.extended
def test_the_embedded_engines_drafts_change_no_token_and_are_counted(tiny_model, tmp_path):
    cool = {"rollout.temperature": 0.1, "actor.optim.lr": 0, "data.train_batch_size": 1, "trainer.save_freq": -1}
    cool |= {"rollout.n": 2, "rollout.ignore_eos": True}
    drafts = {"model.mtp.enable_rollout": True, "model.mtp.method": "ngram", "model.mtp.num_speculative_tokens": 3}
    for name, own in [("without", cool), ("with", cool | drafts)]:
        run_warm(tmp_path / name, settings_for(tmp_path / name, tiny_model(), "wait", 2) | own)
    assert by_row(tmp_path / "with", (1, 2)) == by_row(tmp_path / "without", (1, 2))
    assert total(tmp_path / "with", "rollout/decoding_steps") < total(tmp_path / "without", "rollout/decoding_steps")
    for step in read_metrics(tmp_path / "with/run").values():
        assert 0 < step["rollout/spec_accept_rate"] <= 1 < step["rollout/spec_accept_length"] <= 4


# It is imported by the agent processes, and ends two of them as their first session begins.
DYING = """
import os, pathlib
from rollout.agents.worker import SessionRunner

run = SessionRunner.run

async def dying(self, task):
    for name in ("first", "second"):
        mark = pathlib.Path(__file__).with_name(name)
        if not mark.exists():
            mark.touch()
            os._exit(1)
    return await run(self, task)

SessionRunner.run = dying

from rollout.tools import function_tool

@function_tool
def unused():
    '''Does nothing.'''
"""


@slow
def test_a_round_outlives_an_agent_process_that_dies_twice(tiny_model, tmp_path):
    settings = settings_for(tmp_path, tiny_model(), "partial", 2)
    (tmp_path / "dying.py").write_text(DYING)
    with start_command(
        tmp_path, settings | {"rollout.multi_turn.function_tool_path": tmp_path / "dying.py"}
    ) as running:
        running.finish(seconds=400)
    assert (tmp_path / "second").exists() and not any(line["error"] for line in lines_of(tmp_path, (1, 2)))


@slow
def test_quick_failures_count_against_all_that_were_launched(tiny_model, tmp_path):
    """Two of the six prompts fail at once, and so are two of the first batch's three."""
    settings = agent_settings(tmp_path, tiny_model("served"), "partial", steps=1)
    failing = "async def agent(episode):\n    assert episode.row.extra_info['index'] not in (1, 2)\n"
    (tmp_path / "my_agent.py").write_text(AGENT.replace("async def agent(episode):\n", failing))
    assert "6 of 18 sessions failed" in run_warm(tmp_path, settings).output
