"""The arithmetic recipes on three seeds, and TRL's GRPO trainer with the same task and settings."""

from statistics import fmean
from typing import Any

from configs.compose import load_config
from scripts.benchmarking.running import Run, run_lockstep, run_trl
from scripts.benchmarking.workloads import Bench
from trainer.prepare import default_folder, prepare

SEEDS = (1, 2, 3)


def compare(bench: Bench) -> None:
    if not (data := bench.folder / default_folder("arithmetic")).exists():
        prepare("arithmetic", data)
    runs: dict[str, list[Run]] = {}
    for name in ("ppo", "grpo"):
        settings: dict[str, Any] = {
            "trainer.precision": bench.precision,
            "trainer.save_freq": -1,
            "trainer.test_freq": 100,
        }
        settings |= {"actor_rollout_ref.model.path": bench.model}
        recipe = f"--config-name=recipes/arithmetic_{name}"
        runs[name.upper()] = [run_lockstep(bench, name, settings | {"trainer.seed": seed}, recipe) for seed in SEEDS]
        scores = [
            [step["val-core/arithmetic/acc/mean@1"] for step in (run.steps[0], run.steps[-1])]
            for run in runs[name.upper()]
        ]
        print(
            f"{name}, validation accuracy: {', '.join(f'{first:.1%} to {last:.1%}' for first, last in scores)}",
            flush=True,
        )
    if not bench.options.no_trl:
        runs["TRL's GRPO"] = [run_trl(bench, "grpo", _job(bench, seed)) for seed in SEEDS]
    curves = [
        list(
            zip(
                *([step["critic/score/mean"] for step in run.steps if "critic/score/mean" in step] for run in own),
                strict=True,
            )
        )
        for own in runs.values()
    ]
    print(
        "\nTraining reward: the mean of the seeds, and their range.\n\n"
        f"| Step | {' | '.join(runs)} |\n|---|{'---|' * len(runs)}"
    )
    for step, cells in enumerate(zip(*curves, strict=True), 1):
        print(f"| {step} | {' | '.join(f'{fmean(own):.2f} ({min(own):.2f}-{max(own):.2f})' for own in cells)} |")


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
