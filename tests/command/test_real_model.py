"""The slow tier: real models, downloaded from the Hugging Face hub."""

import re
import subprocess
from pathlib import Path
from statistics import fmean

import pytest

from tests.support.command import read_lines, read_metrics, read_wandb, run_command, wandb_history
from tests.support.models import load_plain

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
GSM8K = ROOT.parent / "shared/data/gsm8k"


def test_the_quickstart_gains_30_points_with_a_useful_critic_and_no_warning(tmp_path):
    output = subprocess.run([ROOT / "scripts/quickstart"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Warning:" not in output.stdout + output.stderr
    steps = list(read_metrics(tmp_path / "checkpoints/lockstep/sentences_ppo").values())
    assert fmean(step["critic/vf_explained_var"] for step in steps[-6:]) > 0.3
    before, after = re.search(r"Validation accuracy: ([\d.]+)% before .*, ([\d.]+)% after", output.stdout).groups()
    assert float(after) - float(before) >= 30
    assert load_plain(re.search(r"Model: +(.*)", output.stdout)[1]).config.num_hidden_layers == 30


def test_the_sentiment_recipe_gains_reward_at_a_bounded_kl(tmp_path):
    run_command(tmp_path, {}, "--config-name=recipes/sentiment_ppo")
    metrics = read_metrics(tmp_path / "checkpoints/lockstep/sentiment_ppo")
    before, after = (metrics[step]["val-core/reviews/reward/mean@1"] for step in (0, max(metrics)))
    assert after - before > 2
    assert max(step.get("actor/reward_kl_penalty", 0) for step in metrics.values()) < 0.5


def test_the_shapes_recipe_gains_20_points_that_need_the_pictures(tmp_path):
    files = {"data.val_files": "[data/shapes/test.jsonl,data/shapes/shuffled.jsonl]"}
    run_command(tmp_path, files, "--config-name=recipes/shapes_grpo")
    metrics = read_metrics(tmp_path / "checkpoints/lockstep/shapes_grpo")
    before, after = (metrics[step]["val-core/shapes/acc/mean@1"] for step in (0, max(metrics)))
    assert after - before >= 0.2 and abs(metrics[max(metrics)]["val-core/shuffled/acc/mean@1"] - 0.5) < 0.15


def test_the_distillation_recipe_cuts_the_held_out_kl_by_a_third(tmp_path):
    run_command(tmp_path, {}, "--config-name=recipes/arithmetic_distill")
    metrics = read_metrics(tmp_path / "checkpoints/lockstep/arithmetic_distill")
    before, after = (metrics[step]["val-core/arithmetic/reverse_kl/mean@2"] for step in (0, max(metrics)))
    assert 0 < after < before * 2 / 3


def test_the_calculator_recipes_raise_tool_use_and_accuracy(tmp_path):
    """The first of them runs the supervised recipe that both start from."""
    for recipe in ("calculator_grpo", "calculator_openai"):
        run_command(tmp_path, {}, f"--config-name=recipes/{recipe}")
        metrics = read_metrics(tmp_path / "checkpoints/lockstep" / recipe)
        for name in ("val-core/products/acc/mean@1", "val-aux/products/used_tools/mean@1"):
            assert metrics[max(metrics)][name] - metrics[0][name] > 0.5


@pytest.mark.skipif(not GSM8K.is_dir(), reason="the GSM8K parquet files are not beside the checkout")
def test_gsm8k_validates_trains_dumps_logs_saves_and_resumes(tmp_path):
    settings = {
        "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data.train_files": GSM8K / "train.parquet",
        "data.val_files": GSM8K / "test.parquet",
        "data.val_max_samples": 8,
        "data.train_batch_size": 4,
        "data.max_prompt_length": 160,
        "data.filter_overlong_prompts": True,
        "data.max_response_length": 48,
        "rollout.n": 2,
        "actor.entropy_coeff": 0.001,  # This model rarely solves one, and the step should still move it.
        "trainer.precision": "fp32",
        "trainer.logger": "[console,wandb]",
        "trainer.test_freq": 1,
        "trainer.save_freq": 1,
        "trainer.max_actor_ckpt_to_keep": 1,
        "trainer.max_critic_ckpt_to_keep": 1,
        "trainer.default_local_dir": tmp_path,
        "trainer.rollout_data_dir": tmp_path / "rollouts",
        "trainer.validation_data_dir": tmp_path / "validation",
    }
    assert re.search(
        r"dropped \d+ of 7473", run_command(tmp_path, {**settings, "trainer.total_training_steps": 1}).output
    )
    assert "Resumed from" in run_command(tmp_path, {**settings, "trainer.total_training_steps": 2}).output
    metrics, history = read_metrics(tmp_path), wandb_history(read_wandb(tmp_path))
    assert list(metrics) == [0, 1, 2]
    assert metrics[2]["actor/grad_norm"] > 0 and metrics[2]["training/rollout_probs_diff_max"] < 1e-3
    assert history[2]["val-core/openai/gsm8k/acc/mean@1"] == metrics[2]["val-core/openai/gsm8k/acc/mean@1"]
    assert len(read_lines(tmp_path / "rollouts/2.jsonl")) == len(read_lines(tmp_path / "validation/2.jsonl")) == 8
    assert load_plain(tmp_path / "global_step_2/actor/huggingface").config.tie_word_embeddings
