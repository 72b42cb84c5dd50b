"""Rewards written for TRL, and those that see the session, through the real command."""

import json

import pytest

import trainer
from tests.support import trl_rewards
from tests.support.command import as_mapping, read_lines, read_metrics, run_warm, toy_settings

FUNCTIONS = """
import zlib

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
