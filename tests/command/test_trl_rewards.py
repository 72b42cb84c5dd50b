"""Rewards written for TRL, and those that see the session, through the real command."""

import json
import os
import subprocess
import sys

import pytest

import trainer
from tests.support import trl_rewards
from tests.support.command import as_mapping, read_lines, read_metrics, run_warm, toy_settings
from tests.support.manual import block

FUNCTIONS = """
import json, os, zlib

async def calls(prompts, completions, solution, trainer_state, log_extra, **columns):
    assert len({str(prompt) for prompt in prompts}) == 1
    log_extra("state", [[trainer_state.global_step, trainer_state.max_steps]] * len(prompts))
    return [len(completions)] * len(completions)

def seeing(solution_str, messages, solution, step, split, num_tokens, group, group_index):
    assert group[group_index]["solution_str"] == solution_str == messages[0]["content"]
    return {"score": 0, "seen": [solution, step, split, num_tokens, len(group)]}

def hidden(**kwargs):
    return [0] * len(kwargs["completions"])

def own(prompts, completions, level, **columns):
    return [zlib.crc32((prompt + text).encode()) % 7 if known else None
            for prompt, text, known in zip(prompts, completions, level)]

async def last_reply(completions, solution, **columns):
    return [None if truth == "?" else len(turns[-1]["content"]) + 100 * sum(turn["role"] == "tool" for turn in turns)
            for turns, truth in zip(completions, solution)]

def recording(trainer_state, log_extra, log_metric, **lists):
    state = {name: getattr(trainer_state, name) for name in ["global_step", "max_steps", "epoch", "num_train_epochs"]}
    with open(os.path.join(os.path.dirname(__file__), "calls.jsonl"), "a") as file:
        for values in zip(*lists.values(), strict=True):
            print(json.dumps(state | dict(zip(lists, values))), file=file)
    return [0.0] * len(lists["prompts"])
"""
TOOLS = '''
from rollout.tools import ParsedReply, ToolCall, function_tool, register_format

@function_tool
def search(query: str):
    """Finds.

    Args:
        query: What to find.
    """
    return "it is 7777"

@register_format("once")
def once(text, tools):
    return ParsedReply("", [ToolCall("search", {"query": "it"})])
'''
TRLS_TRAINER = """
import sys, datasets, mine, transformers, trl

rows = datasets.Dataset.from_json("train.jsonl", cache_dir="cache")
config = trl.GRPOConfig(
    "trl", use_cpu=True, bf16=False, report_to="none", save_strategy="no", shuffle_dataset=False, max_steps=3,
    per_device_train_batch_size=6, num_generations=3, max_completion_length=14, top_k=1, learning_rate=1e-12,
)
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], attention_dropout=0.0)
trl.GRPOTrainer(model, mine.recording, config, rows).train()
"""


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def as_trl_has_it(number, solution):
    return {"prompt": [{"role": "user", "content": f"sum {number}"}], "solution": solution}


def settings_for(folder, model, rows):
    """The rows have neither a data source nor a ground truth."""
    settings = toy_settings(folder, model)
    del settings["reward.custom_reward_function.path"]
    write(folder / "train.jsonl", rows)
    (folder / "mine.py").write_text(FUNCTIONS)
    return settings | {
        "data.train_batch_size": 2,
        "algorithm.adv_estimator": "grpo",
        "reward.num_workers": 1,
        "trainer.total_training_steps": 2,
    }


def test_both_kinds_of_function_tell_a_tools_output_from_the_policys_words(tiny_model, tmp_path):
    rows = [as_trl_has_it(0, "7777"), as_trl_has_it(1, "?")]
    (tmp_path / "tools.py").write_text(TOOLS)
    (tmp_path / "my_session_reward.py").write_text(block("# my_session_reward.py"))
    settings = settings_for(tmp_path, tiny_model(), rows) | {
        "data.ground_truth_key": "solution",
        "data.max_response_length": 90,
        "reward.components.trls": "{type:function,weight:0.5,function:{path:mine.py,name:last_reply}}",
        "reward.components.own": "{type:function,function:{path:my_session_reward.py}}",
        "rollout.multi_turn": "{enable:true,function_tool_path:tools.py,format:once,max_assistant_turns:2}",
        "rollout.agent": "{default_agent_loop:tool_agent,max_turn_tokens:8}",
        "trainer.total_training_steps": 1,
    }
    run_warm(tmp_path, settings)
    lines = read_lines(tmp_path / "rollouts/1.jsonl")
    searched = [line for line in lines if line["gts"] == "7777" and "it is 7777" in line["output"]]
    assert searched and not any(line["acc"] for line in searched)
    for line in searched:
        assert line["own/calls"] >= 1 and line["trls"] == 100 + len(line["messages"][-1]["content"])
    for line in lines:
        assert (line["trls"] is None) == (line["gts"] == "?")
        own = line["acc"] - 0.05 * line["own/calls"] - len(line["response_ids"]) / 10_000
        assert line["score"] == pytest.approx(own + 0.5 * (line["trls"] or 0))


@pytest.mark.slow
def test_a_function_gets_the_same_arguments_as_from_trls_trainer(tiny_model, tmp_path):
    """Both trainers decode greedily, and leave the weights as they are."""
    rows = [as_trl_has_it(number, str(number)) | {"tests": [{"input": number}], "hint": None} for number in range(4)]
    settings = settings_for(tmp_path, tiny_model(), rows) | {
        "data.shuffle": False,
        "rollout.top_k": 1,
        "actor.optim.lr": 1e-12,
        "reward.custom_reward_function": "{path:mine.py,name:recording}",
        "reward.trial_rows": 0,
        "trainer.total_training_steps": 3,
    }
    run_warm(tmp_path, settings)
    ours = (tmp_path / "calls.jsonl").rename(tmp_path / "ours.jsonl")
    offline = {**os.environ, "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", TRLS_TRAINER, tiny_model()], cwd=tmp_path, env=offline, check=True)
    theirs = read_lines(tmp_path / "calls.jsonl")
    assert len(theirs) == 18
    assert sorted(read_lines(ours), key=lambda call: (call["global_step"], call["solution"])) == theirs


@pytest.mark.extended
def test_trls_rewards_train_with_refill_validation_and_a_reward_model(tiny_model, reward_model, tmp_path):
    rows = [as_trl_has_it(number, str(number) if number % 2 else "no answer") for number in range(6)]
    write(tmp_path / "other.jsonl", [{"prompt": "hello", "level": level} for level in (1, None)])
    names = ["accuracy_reward", "think_format_reward", "get_repetition_penalty_reward", "get_soft_overlong_punishment"]
    settings = settings_for(tmp_path, tiny_model(), rows) | trl_rewards.components(names)
    for name in ("calls", "seeing"):
        settings[f"reward.components.{name}"] = f"{{type:function,weight:0,function:{{path:mine.py,name:{name}}}}}"
    settings |= {
        "reward.components.liked": "{type:reward_model,weight:0}",
        "reward.reward_model.enable": True,
        "reward.reward_model.model_path": reward_model("decoder"),
        "algorithm.filter_groups": "{enable:true,gen_batch_size:1,metric:seq_reward}",
        "data.val_files": "[train.jsonl,{path:other.jsonl,scorer:'mine.py:own'}]",
        "data.val_batch_size": 3,
        "rollout.val_kwargs": "{n:2,do_sample:true,temperature:1.0}",
        "trainer.val_before_train": False,
        "trainer.test_freq": 2,
        "trainer.validation_data_dir": tmp_path / "validation",
    }
    output = run_warm(tmp_path, settings).output
    trained, validated = read_lines(tmp_path / "rollouts/2.jsonl"), read_lines(tmp_path / "validation/2.jsonl")
    own = [line for line in validated if line["data_source"] == "other"]
    lines = trained + [line for line in validated if line not in own]
    their_rows = [rows[int(line["input"].split()[2])] for line in lines]
    expected = trl_rewards.trls_own(
        [trl_rewards.function(name) for name in names],
        their_rows,
        [[{"role": "assistant", "content": line["output"]}] for line in lines],
        [line["response_ids"] for line in lines],
    )
    assert len(lines) == 6 + 12 and {each[0] is None for each in expected} == {True, False}
    for line, row, scores in zip(lines, their_rows, expected, strict=True):
        assert [line[name] for name in names] == pytest.approx(scores)
        assert line["score"] == pytest.approx(trl_rewards.weighted(names, scores), abs=1e-6)
        split, size, done = ("train", 3, 1) if line in trained else ("val", 2, 2)
        assert (line["calls"], line["calls/state"]) == (size, [done, 2]) and isinstance(line["liked"], float)
        assert line["seeing/seen"] == [row["solution"], 2, split, len(line["response_ids"]), size]

    assert [line["score"] is None for line in own] == [False, False, True, True]
    assert "No reward applies to 2 of 16 sessions" in output and "other.jsonl, line 2" in output
    metrics = read_metrics(tmp_path / "run")[2]
    assert metrics["train/num_gen_batches"] >= 2
    assert metrics["val-core/other/reward/mean@2"] == pytest.approx((own[0]["score"] + own[1]["score"]) / 2) != 0
    assert (metrics["eval/other/reward/not_applicable/count"], metrics["eval/other/reward/failed/count"]) == (2, 0)


@pytest.mark.slow
def test_a_weighted_list_of_given_functions_and_a_step_to_which_none_applies(tiny_model, tmp_path):
    penalty = trl_rewards.function("get_repetition_penalty_reward")

    def repeats(trainer_state, **kwargs):
        return penalty(**kwargs) if trainer_state.global_step else [None] * len(kwargs["prompts"])

    async def length(completions, trainer_state, **kwargs):
        return [len(text) if trainer_state.global_step else None for text in completions]

    settings = settings_for(tmp_path, tiny_model(), [{"prompt": f"sum {number}"} for number in range(4)])
    result = trainer.train(as_mapping(settings), reward=[repeats, (length, 0.1), (penalty, 0)])
    assert [line["score"] for line in read_lines(tmp_path / "rollouts/1.jsonl")] == [None] * 6
    assert result.metrics[0]["reward/not_applicable/ratio"] == 1 and "critic/score/mean" not in result.metrics[0]
    for line in read_lines(tmp_path / "rollouts/2.jsonl"):
        [expected] = penalty([line["response_ids"]])
        assert line["repetition_penalty_reward"] == line["repeats"] == expected
        assert line["score"] == pytest.approx(expected + 0.1 * len(line["output"]))


@pytest.mark.slow
def test_the_dry_run_tries_such_functions_and_names_what_they_lack(tiny_model, tmp_path):
    rows = [{"prompt": f"sum {number}", "level": number} for number in range(2)]
    settings = settings_for(tmp_path, tiny_model(), rows) | {"trainer.dry_run": True}

    def run(path, name):
        function = {"reward.custom_reward_function": f"{{path:'{path}',name:{name}}}"}
        return run_warm(tmp_path, settings | function, check=False)

    output = run("mine.py", "own").output
    assert "line 1: the reward function does not apply to" in output and "line 2: the reward function gives" in output
    run("mine.py", "calls").assert_refused("has the parameter solution, but no row", "'level'")
    as_text = run("pkg://trl.rewards", "think_format_reward")
    assert as_text.code == 1 and "build the prompt with data.prompt_template" in as_text.output
    run("pkg://trl.rewards", "get_soft_overlong_punishment").assert_refused("reward_kwargs.max_completion_len")
    hint = "is written for TRL, set reward.custom_reward_function.signature=trl"
    run("mine.py", "hidden").assert_refused("ground_truth' is missing", hint)
    settings["data.ground_truth_key"] = "level"
    hidden = run("mine.py", "hidden")
    assert hidden.code == 1 and "KeyError: 'completions'" in hidden.output and hint in hidden.output
