"""`scripts/benchmark curves`."""

import json
import re
import sys
from pathlib import Path

import pytest

from configs.compose import load_config
from scripts.benchmarking import curves
from scripts.benchmarking.__main__ import main
from scripts.benchmarking.running import Run, as_overrides
from tests.support.command import read_metrics

ACCURACY, REWARD = "val-core/arithmetic/acc/mean@1", "critic/score/mean"


@pytest.fixture
def benchmark(tmp_path, monkeypatch, capsys):
    def benchmark(*flags):
        monkeypatch.setattr(sys, "argv", ["benchmark", "curves", f"--folder={tmp_path}", "--precision=fp32", *flags])
        main()
        return capsys.readouterr().out

    return benchmark


def traces_of(page):
    arguments = page.read_text().rpartition("Plotly.newPlot(")[2]
    return json.JSONDecoder().raw_decode(arguments, arguments.index("["))[0]


def test_three_seeds_of_each_trainer_become_a_table_and_a_picture(benchmark, tmp_path, monkeypatch):
    """The runs are scripted. Their rewards follow from the seeds that they are given."""
    configs, jobs = [], []

    def run_lockstep(bench, name, settings, recipe):
        config = load_config(as_overrides(settings), config_name=recipe.removeprefix("--config-name="))
        configs.append(config)
        reward = config.trainer.seed**2 / 100 + (0.5 if config.uses_critic else 0)
        return Run([{ACCURACY: 0.1}, {REWARD: 0}, {REWARD: reward, ACCURACY: reward}], 0, 0, 0)

    def run_trl(bench, name, job):
        jobs.append(job)
        return Run([{REWARD: 0.25}, {REWARD: job["config"]["seed"] / 10}], 0, 0, 0)

    monkeypatch.setattr(curves, "run_lockstep", run_lockstep)
    monkeypatch.setattr(curves, "run_trl", run_trl)
    output = benchmark("--model=some/model")

    assert "grpo, validation accuracy: 10.0% to 1.0%, 10.0% to 4.0%, 10.0% to 9.0%" in output
    assert re.findall(r"(?m)^\|.*", output) == [
        "| Step | PPO | GRPO | TRL's GRPO |",
        "|---|---|---|---|",
        "| 1 | 0.00 (0.00-0.00) | 0.00 (0.00-0.00) | 0.25 (0.25-0.25) |",
        "| 2 | 0.55 (0.51-0.59) | 0.05 (0.01-0.09) | 0.20 (0.10-0.30) |",
    ]
    traces = traces_of(tmp_path / "curves.html")
    bands, means = traces[::2], traces[1::2]
    assert [(mean["name"], mean["xaxis"]) for mean in means] == [("PPO", "x"), ("GRPO", "x2"), ("TRL's GRPO", "x2")]
    assert means[2]["y"] == pytest.approx([0.25, 0.2])
    assert (bands[2]["x"], bands[2]["y"]) == ([1, 2, 2, 1], [0.25, 0.3, 0.1, 0.25])

    assert {config.actor_rollout_ref.model.path for config in configs} == {"some/model"}
    ours, theirs = configs[-1], jobs[-1]["config"]
    assert theirs["learning_rate"] == ours.actor_rollout_ref.actor.optim.lr
    assert theirs["num_generations"] == ours.actor_rollout_ref.rollout.n
    assert theirs["max_completion_length"] == ours.data.max_response_length
    assert theirs["max_steps"] == ours.trainer.total_training_steps
    assert jobs[-1]["responses"] == ours.data.train_batch_size * ours.actor_rollout_ref.rollout.n
    assert jobs[-1]["rows"] == tmp_path / ours.data.train_files[0] and jobs[-1]["rows"].is_file()


@pytest.mark.slow
def test_the_table_has_the_rewards_of_real_runs_of_both_trainers(benchmark, tiny_model, tmp_path, monkeypatch):
    """It installs TRL."""
    monkeypatch.setattr(curves, "SEEDS", (1,))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    output = benchmark(f"--model={tiny_model()}")
    table = [re.findall(r"(\S+) \(", line) for line in re.findall(r"(?m)^\| \d+ \|.*", output)]
    assert len(table) == 12
    for column, prefix in enumerate(["ppo", "grpo", "trl-grpo"]):
        [folder] = tmp_path.glob(f"{prefix}-*")
        metrics = read_metrics(folder)
        assert [row[column] for row in table] == [f"{metrics[step][REWARD]:.2f}" for step in range(1, 13)]
