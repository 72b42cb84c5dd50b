"""The arithmetic recipes on three seeds, and TRL's GRPO trainer with the same task and settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from configs.compose import load_config
from scripts.benchmarking.running import Run, run_lockstep, run_trl
from scripts.benchmarking.workloads import Bench
from trainer.prepare import default_folder, prepare

SEEDS = (1, 2, 3)
_PPO, _GRPO, _TRL = "PPO", "GRPO", "TRL's GRPO"
_COLOURS = {_PPO: "47,163,107", _GRPO: "59,125,221", _TRL: "232,131,58"}
_ACCURACY, _REWARD = "val-core/arithmetic/acc/mean@1", "critic/score/mean"


def compare(bench: Bench) -> None:
    if not (data := bench.folder / default_folder("arithmetic")).exists():
        prepare("arithmetic", data)
    runs = {name: _run_recipe(bench, name.lower()) for name in (_PPO, _GRPO)}
    if not bench.options.no_trl:
        runs[_TRL] = [run_trl(bench, "grpo", _job(bench, seed)) for seed in SEEDS]
    show(runs, bench.folder / "curves.html")


def show(runs: Mapping[str, Sequence[Run]], page: Path) -> None:
    rewards = {  # [seed, step]
        name: np.array([[step[_REWARD] for step in run.steps if _REWARD in step] for run in own])
        for name, own in runs.items()
    }
    print(f"\nTraining reward: the mean of the seeds, and their range. {page} draws it.\n")
    print(f"| Step | {' | '.join(runs)} |\n|---|{'---|' * len(runs)}")
    for step, cells in enumerate(zip(*(own.T for own in rewards.values()), strict=True), 1):
        print(f"| {step} | {' | '.join(f'{own.mean():.2f} ({own.min():.2f}-{own.max():.2f})' for own in cells)} |")

    figure = make_subplots(cols=2, shared_yaxes=True, x_title="Step", horizontal_spacing=0.03)
    for name, own in rewards.items():
        steps, colour = list(range(1, own.shape[1] + 1)), _COLOURS[name]
        outline = {"x": steps + steps[::-1], "y": [*own.max(0), *own.min(0)[::-1]]}
        band = go.Scatter(**outline, mode="none", fill="toself", fillcolor=f"rgba({colour},0.18)", showlegend=False)
        mean = go.Scatter(x=steps, y=own.mean(0), name=name, line_color=f"rgb({colour})")
        figure.add_traces([band, mean], rows=1, cols=1 if name == _PPO else 2)
    figure.update_layout(template="simple_white", yaxis_title="Training reward", legend={"orientation": "h", "y": 1.1})
    figure.update_layout(margin={"t": 10, "r": 10}).write_html(page, config={"displayModeBar": False})


def _run_recipe(bench: Bench, name: str) -> list[Run]:
    settings = {"actor_rollout_ref.model.path": bench.model, "trainer.precision": bench.precision}
    ends_only = {"trainer.save_freq": -1, "trainer.test_freq": 100}
    recipe = f"--config-name=recipes/arithmetic_{name}"
    runs = [run_lockstep(bench, name, {**settings, **ends_only, "trainer.seed": seed}, recipe) for seed in SEEDS]
    gains = (f"{run.steps[0][_ACCURACY]:.1%} to {run.steps[-1][_ACCURACY]:.1%}" for run in runs)
    print(f"{name}, validation accuracy: {', '.join(gains)}", flush=True)
    return runs


def _job(bench: Bench, seed: int) -> dict[str, Any]:
    config = load_config(config_name="recipes/arithmetic_grpo")
    roles, data = config.actor_rollout_ref, config.data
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
