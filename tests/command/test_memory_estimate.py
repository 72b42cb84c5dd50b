"""The dry run's estimate against the peak that a rank really reaches. `-s` prints the figures."""

import re

import pytest

from tests.support.command import read_metrics, run_command, toy_settings

GRPO = {"algorithm.adv_estimator": "grpo"}
RUNS = {
    "grpo": GRPO,
    "ppo-with-reference": {"algorithm.use_kl_in_reward": True},
    "no-checkpointing": GRPO | {"model.enable_gradient_checkpointing": False},
    "lora": GRPO | {"model.lora_rank": 16, "trainer.precision": "auto"},
    "two-devices": GRPO | {"trainer.n_gpus_per_node": 2, "trainer.precision": "auto"},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_the_estimate_is_near_the_measured_peak(name, tmp_path):
    settings = toy_settings(tmp_path, "HuggingFaceTB/SmolLM2-135M-Instruct", rows=4) | RUNS[name]
    settings |= {"rollout.n": 4, "rollout.ignore_eos": True, "data.max_response_length": 48}
    settings |= {"actor.entropy_coeff": 0.001, "trainer.total_training_steps": 2}
    plan = run_command(tmp_path, settings | {"trainer.dry_run": True}).output
    estimated = max(map(float, re.findall(r"([\d.]+) GiB  on trainer", plan)))
    run_command(tmp_path, settings)
    measured = read_metrics(tmp_path / "run")[2]["actor/perf/cpu_memory_used_gb"]
    print(f"{name}: estimated {estimated:.2f} GiB, measured {measured:.2f} GiB, {estimated / measured - 1:+.0%}")
    assert estimated == pytest.approx(measured, rel=0.3)
