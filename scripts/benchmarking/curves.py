"""The arithmetic recipes on three seeds, and TRL's GRPO trainer with the same task and settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import plotly.graph_objects as go
from numpy.typing import NDArray
from plotly.subplots import make_subplots

from configs.compose import load_config
from configs.sections import MODEL
from scripts.benchmarking.running import Run, run_lockstep, run_trl
from scripts.benchmarking.workloads import Bench
from trainer.prepare import default_folder, prepare

SEEDS = (1, 2, 3)
_PPO = "PPO"
_GRPO = "GRPO"
_TRL = "TRL's GRPO"
_COLOURS = {_PPO: "47,163,107", _GRPO: "59,125,221", _TRL: "232,131,58"}
ACCURACY = "val-core/arithmetic/acc/mean@1"
_REWARD = "critic/score/mean"

Rewards = Mapping[str, NDArray[np.float64]]  # By trainer, as [seed, step].


def compare(bench: Bench) -> None:
    data = bench.folder / default_folder("arithmetic")
    if not data.exists():
        prepare("arithmetic", data)
    runs = {name: _run_recipe(bench, name.lower()) for name in (_PPO, _GRPO)}
    if not bench.options.no_trl:
        runs[_TRL] = [run_trl(bench, "grpo", _job(bench, seed)) for seed in SEEDS]
    rewards = {name: np.array([_rewards_of(run) for run in own]) for name, own in runs.items()}
    page = bench.folder / "curves.html"
    print(f"\nTraining reward: the mean of the seeds, and their range. {page} draws it.\n")
    _print_table(rewards)
    _draw(rewards, page)


def _rewards_of(run: Run) -> list[float]:
    return [step[_REWARD] for step in run.steps if _REWARD in step]


def _print_table(rewards: Rewards) -> None:
    print(f"| Step | {' | '.join(rewards)} |\n|---|{'---|' * len(rewards)}")
    by_step = zip(*(own.T for own in rewards.values()), strict=True)
    for step, by_trainer in enumerate(by_step, 1):
        cells = [f"{seeds.mean():.2f} ({seeds.min():.2f}-{seeds.max():.2f})" for seeds in by_trainer]
        print(f"| {step} | {' | '.join(cells)} |")


def _draw(rewards: Rewards, page: Path) -> None:
    """PPO on the left, and the two GRPO trainers on the right."""
    figure = make_subplots(cols=2, shared_yaxes=True, x_title="Step", horizontal_spacing=0.03)
    for name, own in rewards.items():
        steps = list(range(1, own.shape[1] + 1))
        colour = _COLOURS[name]
        outline = {"x": steps + steps[::-1], "y": [*own.max(0), *own.min(0)[::-1]]}
        band = go.Scatter(**outline, mode="none", fill="toself", fillcolor=f"rgba({colour},0.18)", showlegend=False)
        mean = go.Scatter(x=steps, y=own.mean(0).tolist(), name=name, line_color=f"rgb({colour})")
        figure.add_traces([band, mean], rows=1, cols=1 if name == _PPO else 2)
    figure.update_layout(template="simple_white", yaxis_title="Training reward", legend={"orientation": "h", "y": 1.1})
    figure.update_layout(margin={"t": 10, "r": 10}).write_html(page, config={"displayModeBar": False})


def _run_recipe(bench: Bench, name: str) -> list[Run]:
    settings = {f"{MODEL}.path": bench.model, "trainer.precision": bench.precision}
    ends_only = {"trainer.test_freq": 100}
    recipe = f"--config-name=recipes/arithmetic_{name}"
    runs = [run_lockstep(bench, name, {**settings, **ends_only, "trainer.seed": seed}, recipe) for seed in SEEDS]
    gains = (f"{run.steps[0][ACCURACY]:.1%} to {run.steps[-1][ACCURACY]:.1%}" for run in runs)
    print(f"{name}, validation accuracy: {', '.join(gains)}", flush=True)
    return runs


def _job(bench: Bench, seed: int) -> dict[str, Any]:
    config = load_config(config_name="recipes/arithmetic_grpo")
    roles = config.actor_rollout_ref
    data = config.data
    theirs = {
        "seed": seed,
        "learning_rate": roles.actor.optim.lr,
        "num_generations": roles.rollout.n,
        "max_completion_length": data.max_response_length,
        "max_steps": config.trainer.total_training_steps,
        "per_device_train_batch_size": 16,
    }
    responses = data.train_batch_size * roles.rollout.n
    return {
        "rows": bench.folder / data.train_files[0],
        "responses": responses,
        "reward": "arithmetic",
        "config": theirs,
    }
