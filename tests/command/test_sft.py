"""Supervised training through the real command, against the loss that `transformers` gives for `labels`."""

import json

import pyarrow
import pyarrow.parquet
import pytest
import torch

from tests.support import plain
from tests.support.command import assert_same_bits, read_lines, read_metrics, run_command, run_warm, toy_settings
from tests.support.models import EOS_IDS, load_plain, tiny_tokenizer
from tests.support.replay import RATE, Replay
from trainer import main_sft

TWO = {"trainer.n_gpus_per_node": 2}


def said(role, content):
    return {"role": role, "content": content}


DIALOGUES = [
    [said("user", "hi"), said("assistant", "hello there")],
    [said("user", "hi"), said("assistant", "hello"), said("user", "how so?"), said("assistant", "so")],
    [said("system", "be brief"), said("user", "1 + 1?"), said("assistant", "2"), said("user", "thanks")],
    [said("user", "and now?"), said("assistant", "")],
    [said("user", "a longer question than most"), said("assistant", "with a longer answer too")],
]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def settings_for(folder, model):
    return {
        "model.path": model,
        "data.train_files": write(folder / "train.jsonl", [{"messages": each} for each in DIALOGUES]),
        "data.train_batch_size": len(DIALOGUES),
        "actor.optim.lr": RATE,
        "trainer.device": "cpu",
        "trainer.precision": "fp32",
        "trainer.total_training_steps": 1,
        "trainer.default_local_dir": folder / "run",
        "trainer.rollout_data_dir": folder / "rollouts",
        "trainer.dump_token_ids": True,
    }


def sft(folder, settings, *flags, check=True):
    return run_warm(folder, settings, *flags, check=check, main=main_sft.main)


def labels_loss(model, dialogues):
    """The tiny tokenizer has a token for each character, so the template can be written out by hand."""
    tokenizer, rows = tiny_tokenizer(), []
    for dialogue in dialogues:
        pairs = []
        for message in dialogue:
            is_reply = message["role"] == "assistant"
            pieces = [(f"<start>{message['role']}\n", False), (f"{message['content']}<end>", is_reply), ("\n", False)]
            pairs += [(token, token if learnt else -100) for text, learnt in pieces for token in tokenizer.encode(text)]
        rows.append(torch.tensor(pairs))
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence([row[:, place] for row in rows], batch_first=True, padding_value=filler)
        for place, filler in enumerate([0, -100])
    )
    return model(input_ids=ids, labels=labels, use_cache=False).loss


def assert_step_is_plain(folder, model_folder):
    model, metrics = load_plain(model_folder), read_metrics(folder / "run")[1]
    replay = Replay("actor", model, folder / "run", 1)
    replay.step(labels_loss(model, DIALOGUES))
    replay.assert_matches(metrics, type(model))
    assert metrics["train/loss"] == pytest.approx(replay.losses[0], rel=1e-5)
    assert (metrics["train/grad_norm"], metrics["train/lr"]) == (metrics["actor/grad_norm"], RATE)


def test_a_step_is_the_labels_loss_and_rl_starts_from_the_runs_folder(tiny_model, tmp_path):
    held_out = [[said("user", "new"), said("assistant", "one")], [said("user", "q"), said("assistant", "a b c d")]]
    settings = settings_for(tmp_path, tiny_model()) | {"actor.ppo_micro_batch_size_per_gpu": 2}
    settings["data.val_files"] = write(tmp_path / "test.jsonl", [{"messages": each} for each in held_out])
    output = sft(tmp_path, settings).output
    assert_step_is_plain(tmp_path, tiny_model())
    export, metrics = tmp_path / "run/global_step_1/actor/huggingface", read_metrics(tmp_path / "run")
    for step, model in enumerate([tiny_model(), export]):
        assert metrics[step]["val/loss"] == pytest.approx(labels_loss(load_plain(model), held_out).item(), rel=1e-5)
    assert "train/loss:" in output and "val/loss:" in output and "WARNING" not in output
    assert not [name for name in metrics[1] if any(word in name for word in ("gen", "score", "reward", "old_log"))]
    assert "val/loss" in (tmp_path / "run/report.html").read_text()

    (tmp_path / "rl").mkdir()
    run_warm(tmp_path, toy_settings(tmp_path / "rl", tmp_path / "run") | {"trainer.total_training_steps": 1})
    lines = read_lines(tmp_path / "rl/rollouts/1.jsonl")
    batch = plain.Padded.of([line["prompt_ids"] for line in lines], [line["response_ids"] for line in lines])
    sampled = torch.tensor([value for line in lines for value in line["rollout_log_probs"]])
    expected = plain.log_probs_and_entropy(load_plain(export), batch)[0][batch.mask > 0]
    torch.testing.assert_close(sampled, expected, atol=1e-4, rtol=0)

    # The RL run's own dump: the responses that ended and scored well, token for token.
    least = sorted(line["score"] for line in lines)[3]
    good = [line for line in lines if line["score"] >= least and line["response_ids"][-1] in EOS_IDS]
    again = settings_for(tmp_path / "rl", tiny_model()) | {"data.train_files": tmp_path / "rl/rollouts/1.jsonl"}
    again |= {"trainer.default_local_dir": tmp_path / "again", "trainer.rollout_data_dir": tmp_path / "learnt"}
    again["data.train_batch_size"] = len(good)
    sft(tmp_path, again, check=False).assert_refused("this is a dump", "data.min_score")
    output = sft(tmp_path, again | {"data.min_score": least}).output
    assert "that score below data.min_score" in output and "that were cut off" in output
    learnt = read_lines(tmp_path / "learnt/1.jsonl")
    tokens = [sorted((line["prompt_ids"], line["response_ids"]) for line in each) for each in (learnt, good)]
    assert tokens[0] == tokens[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("llama", TWO),
        ("llama", {**TWO, "engine.tensor_model_parallel_size": 2}),
        ("qwen3", {**TWO, "engine.pipeline_model_parallel_size": 2}),
        ("qwen3_5", {**TWO, "engine.ulysses_sequence_parallel_size": 2}),
        ("qwen3_moe", {**TWO, "engine.ep_size": 2}),
        ("llama", {"model.use_remove_padding": False}),
    ],
)
def test_no_layout_changes_the_step(model, layout, tiny_model, tmp_path):
    sft(tmp_path, settings_for(tmp_path, tiny_model(model)) | layout)
    assert_step_is_plain(tmp_path, tiny_model(model))


@pytest.mark.parametrize(
    "more", [{"model.lora_rank": 4}, pytest.param({}, marks=pytest.mark.slow)], ids=["lora", "all"]
)
def test_a_resumed_run_has_the_same_bits(more, tiny_model, tmp_path):
    for name, limits in [("whole", [5]), ("resumed", [3, 5])]:
        folder = tmp_path / name
        folder.mkdir()
        for limit in limits:
            own = {"data.train_batch_size": 2, "trainer.total_training_steps": limit}
            sft(folder, settings_for(folder, tiny_model()) | more | own)
    assert_same_bits(tmp_path / "whole", tmp_path / "resumed")


@pytest.mark.slow
def test_a_script_for_verls_trainer_runs_as_a_program(tiny_model, tmp_path):
    rows = [{"messages": each} for each in DIALOGUES]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "train.parquet")
    script = f"""data.train_files=train.parquet data.val_files=train.parquet data.train_batch_size=2 data.num_workers=0
        data.micro_batch_size_per_gpu=1 data.messages_key=messages data.pad_mode=no_padding data.max_length=99
        model=hf_model model.path={tiny_model()} model.use_remove_padding=True engine=megatron engine.use_mbridge=True
        optim=megatron optim.lr=2e-5 optim.lr_decay_style=cosine optim.min_lr=2e-6 optim.betas=[0.9,0.95]
        checkpoint.save_contents=[model,optimizer,extra] trainer.total_epochs=2 trainer.test_freq=after_each_epoch
        trainer.save_freq=-1 trainer.max_ckpt_to_keep=1 trainer.logger=[console,tensorboard,wandb] trainer.device=cpu
        trainer.keep_best.metric=val/loss trainer.keep_best.mode=min"""
    run_command(tmp_path, {}, *script.split(), launcher=("-m", "trainer.main_sft"))
    folder = tmp_path / "checkpoints/lockstep/sft"
    metrics = read_metrics(folder)
    assert [step for step in metrics if "val/loss" in metrics[step]] == [0, 2, 4]
    assert metrics[1]["train/lr"] == 2e-5 > metrics[4]["train/lr"] > 2e-6
    assert (folder / "best_checkpointed_iteration.txt").read_text() == "4"
    assert (folder / "global_step_4/actor/huggingface/model.safetensors").exists()


def test_the_dry_run_shows_what_carries_loss_and_names_the_keys_of_rl(tiny_model, tmp_path):
    settings = settings_for(tmp_path, tiny_model()) | {"trainer.dry_run": True}
    of_rl = {"rollout.name": "vllm", "algorithm.adv_estimator": "grpo", "reward_model.enable": True}
    output = sft(tmp_path, settings | of_rl).output
    assert "| [[hello there<end>]]" in output and "1 step(s) of 5 dialogues" in output
    assert "No effect: actor_rollout_ref.rollout.name, algorithm.adv_estimator, reward_model.enable" in output
    assert "actor update" in output and "generation" not in output and "replica" not in output
    sft(tmp_path, settings | {"distillation.enabled": True}, check=False).assert_refused("trainer.main_ppo_sync")


def test_a_run_without_an_export_is_no_model(tiny_model, tmp_path):
    (tmp_path / "early").mkdir()
    (tmp_path / "early/run.json").write_text("{}")
    settings = toy_settings(tmp_path, tmp_path / "early")
    run_warm(tmp_path, settings, check=False).assert_refused("has saved no step")
    own = {"trainer.default_local_dir": tmp_path / "early"}
    run_warm(tmp_path, settings | own, check=False).assert_refused("is this run's own folder")


def test_torchrun_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "8")
    sft(tmp_path, {}, check=False).assert_refused("python -m trainer.main_sft` once, without torchrun")
