"""Whole runs: validation, dumps, trackers, checkpoints and resuming."""

import json

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import plain
from tests.support.command import (
    assert_same_bits,
    read_lines,
    read_metrics,
    read_tensors,
    read_wandb,
    run_command,
    toy_settings,
    wandb_history,
    write_rows,
)
from tests.support.isolation import LOOPBACK, only_loopback, traced_addresses
from tests.support.models import EOS_IDS, load_plain

# Only the last of five validation rows scores 1. The user's own modules have the names of our packages.
SHADOWING_REWARD = """
import os

def compute_score(data_source, solution_str, ground_truth, extra_info, home):
    assert os.environ["HOME"] == home
    if data_source == "held/out":
        return ground_truth == "4"
    return {"score": sum(letter in "aeiou" for letter in solution_str), "letters": len(solution_str)}
"""

CHECKS_DUMPS_FIRST = """
import json, sys, wandb
from trainer.main_ppo_sync import main

log = wandb.Run.log

def checked_log(run, data, step, **options):
    for folder, marker, count in [("rollouts", "actor/loss", 6), ("validation", "timing_s/testing", 5)]:
        if marker in data:
            assert len([json.loads(line) for line in open(f"{folder}/{step}.jsonl")]) == count
            print("dump was first:", folder, step)
    log(run, data, step=step, **options)

wandb.Run.log = checked_log
sys.exit(main())
"""

FAILS_IN_THE_SECOND_SAVE = """
import sys
from trainer.main_ppo_sync import main
from workers.roles.handles import TrainedRole

save, saves = TrainedRole.start_writing, []

def failing_save(role, *args, **kwargs):
    saves.append(role)
    if len(saves) == 4:
        raise OSError(28, "No space left on device")
    return save(role, *args, **kwargs)

TrainedRole.start_writing = failing_save
sys.exit(main())
"""

ABORTS_REQUESTS = """
import itertools, sys
from trainer.main_ppo_sync import main
from rollout.engines import embedded
from workers.decoding.requests import Generation

generate, numbers = embedded._ClientInRounds.generate, itertools.count()

async def aborting(client, request):
    is_late = next(numbers) >= 5  # The first is validation's, and the next four are those of step 1.
    generation = await generate(client, request)
    return Generation([], [], "abort") if is_late or request.sample == 1 else generation

embedded._ClientInRounds.generate = aborting
sys.exit(main())
"""


def settings_in(folder, model):
    """Four rows in batches of two, for two epochs."""
    (folder / "reward.py").write_text(SHADOWING_REWARD)
    (folder / "configs").mkdir(exist_ok=True)
    for name in ("configs/__init__.py", "workers.py", "rollout.py"):
        (folder / name).write_text("raise RuntimeError('this belongs to the user')")
    return {
        **toy_settings(folder, model, rows=4),
        "reward.custom_reward_function.path": "reward.py",
        "reward.custom_reward_function.reward_kwargs.home": "${oc.env:HOME}",
        "data.val_files": write_rows(folder / "val.jsonl", 5, source="held/out"),
        "data.train_batch_size": 2,
        "data.val_batch_size": 2,
        "actor.optim.lr": 1e-2,
        "actor.optim.lr_scheduler_type": "cosine",
        "algorithm.use_kl_in_reward": True,
        "algorithm.kl_ctrl.type": "adaptive",
        "algorithm.kl_ctrl.horizon": 6,
        "trainer.total_epochs": 2,
        "trainer.total_training_steps": 10,
        "trainer.test_freq": 3,
        "trainer.save_freq": 3,
        "trainer.validation_data_dir": folder / "validation",
    }


@pytest.fixture(scope="module")
def whole_run(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    settings = {**settings_in(folder, tiny_model()), "trainer.logger": "[console,wandb,tensorboard]"}
    return folder, run_command(folder, settings, launcher=("-c", CHECKS_DUMPS_FIRST)).output


def test_when_epochs_run_out_the_last_step_is_saved_and_validated(whole_run):
    folder, output = whole_run
    assert "Training steps 1 to 4, the limit set by trainer.total_epochs=2" in output
    metrics = read_metrics(folder / "run")
    assert [metrics[step]["training/epoch"] for step in (1, 2, 3, 4)] == [0, 0, 1, 1]
    assert [step for step in metrics if "timing_s/testing" in metrics[step]] == [0, 3, 4]
    assert (folder / "run/latest_checkpointed_iteration.txt").read_text() == "4"
    assert sorted(path.name for path in folder.glob("run/global_step_*")) == ["global_step_3", "global_step_4"]
    assert [path.parts[-4:-2] for path in folder.glob("run/*/*/*/*.safetensors")] == [("global_step_4", "actor")]


def test_validation_keeps_its_last_partial_batch(whole_run):
    folder, output = whole_run
    assert "step:4 - val-core/held/out/acc/mean@1:0.2\n" in output
    lines = read_lines(folder / "validation/4.jsonl")
    assert [(line["gts"], line["acc"], line["reward"]) for line in lines][3:] == [("3", False, 0), ("4", True, 1)]


def test_training_dumps_are_sorted_and_their_extras_are_logged(whole_run):
    folder, _ = whole_run
    lines, metrics = read_lines(folder / "rollouts/2.jsonl"), read_metrics(folder / "run")[2]
    assert [line["uid"] for line in lines] == sorted({line["uid"] for line in lines})
    assert [line["letters"] for line in lines] == [len(line["output"]) for line in lines]
    assert metrics["reward_extra/letters/mean"] == pytest.approx(sum(line["letters"] for line in lines) / 6)


def test_every_tracker_has_the_last_metrics_and_each_dump_came_first(whole_run):
    folder, output = whole_run
    records, metrics = read_wandb(folder / "run"), read_metrics(folder / "run")
    history = wandb_history(records)
    assert history.keys() == metrics.keys() and history[4].items() >= metrics[4].items()
    assert any(record.HasField("exit") and record.exit.exit_code == 0 for record in records)
    config = {item.key: json.loads(item.value_json) for record in records for item in record.run.config.update}
    assert config["data"]["train_batch_size"] == 2
    table = json.loads(next(folder.glob("run/wandb/offline-run-*/files/media/table/val/generations_4*")).read_text())
    assert [row[3] for row in table["data"]] == [line["output"] for line in read_lines(folder / "validation/4.jsonl")]
    assert output.count("dump was first:") == 4 + 3
    events = EventAccumulator(str(folder / "tensorboard_log/lockstep/run")).Reload()
    assert [event.step for event in events.Scalars("val-core/held/out/acc/mean@1")] == [0, 3, 4]


@pytest.mark.slow
def test_an_interrupted_run_resumes_to_the_same_bits(whole_run, tiny_model, tmp_path):
    """It resumes in the middle of an epoch after a failed save, and then at the end of one."""
    keep_one = {"trainer.save_freq": 1, "trainer.max_actor_ckpt_to_keep": 1, "trainer.max_critic_ckpt_to_keep": 1}
    settings, run = {**settings_in(tmp_path, tiny_model()), **keep_one}, tmp_path / "run"
    for saved_step in (1, 2):
        failed = run_command(tmp_path, settings, launcher=("-c", FAILS_IN_THE_SECOND_SAVE), check=False)
        failed.assert_refused(f"global_step_{saved_step + 1}", "No space left")
        assert [path.name for path in run.glob("global_step_*")] == [f"global_step_{saved_step}"]
    assert "Resumed from" in run_command(tmp_path, settings).output
    assert [path.name for path in run.iterdir() if path.is_dir() and path.name != ".report"] == ["global_step_4"]
    assert_same_bits(tmp_path, whole_run[0])
    assert "Nothing to train" in run_command(tmp_path, settings).output


@pytest.mark.slow
def test_val_only_on_two_devices_generates_with_the_saved_actor(whole_run, tiny_model, tmp_path):
    checkpoint = whole_run[0] / "run/global_step_4"
    resume = {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": checkpoint, "data.train_files": None}
    only = {"trainer.val_only": True, "trainer.val_before_train": False, "trainer.logger": "wandb"}
    changed = {"trainer.n_gpus_per_node": 2, "data.val_batch_size": 8}
    run_command(tmp_path, {**settings_in(tmp_path, tiny_model()), **resume, **only, **changed})
    assert wandb_history(read_wandb(tmp_path / "run"))[4]["val-core/held/out/acc/mean@1"] == 0.2
    assert list(read_metrics(tmp_path / "run")) == [4] and not list(tmp_path.glob("run/global_step_*"))
    lines, model = read_lines(tmp_path / "validation/4.jsonl"), load_plain(checkpoint / "actor/huggingface")
    for line in lines:
        prompt = torch.tensor([line["prompt_ids"]])
        assert line["response_ids"] == model.generate(prompt)[0, prompt.shape[1] :].tolist()
    assert [line["output"] for line in lines] != [
        line["output"] for line in read_lines(whole_run[0] / "validation/0.jsonl")
    ]


@pytest.mark.slow
def test_a_failed_validation_loses_no_step_and_is_made_up_for(tiny_model, tmp_path):
    settings = {
        **settings_in(tmp_path, tiny_model()),
        "trainer.total_training_steps": 1,
        "trainer.val_before_train": False,
        "reward.trial_rows": 0,
    }
    (tmp_path / "reward.py").write_text(SHADOWING_REWARD.replace('ground_truth == "4"', "None"))
    run_command(tmp_path, settings, check=False).assert_refused("val.jsonl, line")
    assert len(read_lines(tmp_path / "rollouts/1.jsonl")) == 6
    (tmp_path / "reward.py").write_text(SHADOWING_REWARD)
    run_command(tmp_path, settings)
    assert read_metrics(tmp_path / "run")[1].keys() >= {"actor/loss", "val-core/held/out/acc/mean@1"}


def test_aborted_requests_crash_nothing_even_when_all_are(tiny_model, tmp_path):
    settings = {**toy_settings(tmp_path, tiny_model(), rows=1), "rollout.n": 4, "actor.use_kl_loss": True}
    settings |= {"trainer.total_epochs": 2, "trainer.save_freq": 1, "data.val_files": settings["data.train_files"]}
    run_command(tmp_path, {**settings, "trainer.test_freq": 2}, launcher=("-c", ABORTS_REQUESTS))
    metrics = read_metrics(tmp_path / "run")
    assert all(value is not None for step in metrics.values() for value in step.values())
    assert [metrics[step]["response/aborted_ratio"] for step in (1, 2)] == [0.25, 1]
    per_token = [value for name, value in metrics[2].items() if name.startswith("timing_per_token_ms/")]
    assert per_token == [0.0] * 6
    assert [line["stop_reason"] for line in read_lines(tmp_path / "rollouts/2.jsonl")] == ["finish_abort"] * 4
    before, after = (read_tensors(tmp_path / f"run/global_step_{step}/actor/model") for step in (1, 2))
    torch.testing.assert_close(before, after, atol=0, rtol=0)


@pytest.mark.extended
def test_an_unknown_model_with_a_users_yaml_an_older_spelling_and_ignore_eos(tiny_model, tmp_path):
    (tmp_path / "constant.py").write_text("async def fixed(**arguments):\n    return 0.37")
    (tmp_path / "mine.yaml").write_text(
        "custom_reward_function: {path: constant.py, name: fixed}\ntrainer: {total_epochs: 1}"
    )
    settings = {**toy_settings(tmp_path, tiny_model("jamba")), "rollout.ignore_eos": True, "rollout.max_model_len": 36}
    del settings["reward.custom_reward_function.path"]
    finished = run_command(tmp_path, settings, "--config-path", ".", "--config-name", "mine")
    assert "The actor takes the plain path, in padded batches: it has linear_attention layers." in finished.output
    assert read_metrics(tmp_path / "run")[1]["critic/score/mean"] == pytest.approx(0.37)
    lines = read_lines(tmp_path / "rollouts/1.jsonl")
    assert {len(line["prompt_ids"]) + len(line["response_ids"]) for line in lines} == {36}
    assert any(set(line["response_ids"][:-1]) & set(EOS_IDS) for line in lines)
    batch = plain.Padded.of([line["prompt_ids"] for line in lines], [line["response_ids"] for line in lines])
    expected = plain.log_probs_and_entropy(load_plain(tiny_model("jamba")), batch)[0][batch.mask > 0]
    assert [value for line in lines for value in line["rollout_log_probs"]] == pytest.approx(
        expected.tolist(), abs=1e-4
    )


def test_a_local_run_binds_and_contacts_only_loopback(tiny_model, tmp_path):
    """On one Ray CPU, in bf16, with a model that samples ids which its tokenizer lacks."""
    settings = {**toy_settings(tmp_path, tiny_model("qwen2")), "trainer.total_epochs": 1, "trainer.precision": "bf16"}
    run_command(tmp_path, {**settings, "ray_kwargs.ray_init.num_cpus": 1}, wrapper=only_loopback(tmp_path / "trace"))
    assert traced_addresses(tmp_path / "trace") <= LOOPBACK
    assert max(token for line in read_lines(tmp_path / "rollouts/1.jsonl") for token in line["response_ids"]) > 60
    assert 0 < read_metrics(tmp_path / "run")[1]["training/rollout_probs_diff_mean"] < 0.01
