"""Seconds per step, beside TRL's and beside the machine's limit."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from configs.sections import CRITIC, MODEL, ROLLOUT
from scripts.benchmarking.models import FAMILIES, save_random_model
from scripts.benchmarking.peer import Peer
from scripts.benchmarking.running import Run, run_lockstep
from scripts.benchmarking.workloads import SAMPLES, SMOLVLM, Bench
from workers.cluster.devices.speed import product_rate

PROMPTS_AND_EXAMPLES = {"short": (8, 0), "long": (2, 4)}
_FILLING_SAMPLES = 15  # With their prompt, they about fill a micro-batch on a CPU.
_BASELINE = "The baseline"
_PHASES = ("gen", "values", "update_critic", "update_actor")


def agent_settings(name: str) -> dict[str, Any]:
    agent = f"{ROLLOUT}.agent"
    return {
        f"{agent}.agent_loop_config_path": Path(__file__).with_name("agents.yaml"),
        f"{agent}.default_agent_loop": name,
    }


def compare(bench: Bench, part: str) -> None:
    if part in FAMILIES:
        bench = dataclasses.replace(bench, model=save_random_model(bench.folder / part, FAMILIES[part]))
    elif part == "vision" and not bench.options.model:
        bench = dataclasses.replace(bench, model=SMOLVLM)
    sides = _sides(bench, part)
    if bench.options.baseline:
        sides.setdefault(_BASELINE, partial(sides["Lockstep"], checkout=bench.options.baseline))
    rates = [_product_rate(bench)]
    results: dict[str, list[Run]] = {name: [] for name in sides}
    for _ in range(bench.options.rounds):
        for name, start in sides.items():
            run = start()
            results[name].append(run)
            rates.append(_product_rate(bench))
            print(f"{part}, {name}: {_values([run], 'timing_s/step')} s", flush=True)
    _print_results(part, results, rates)


def _print_results(part: str, results: dict[str, list[Run]], rates: list[float]) -> None:
    print(f"\n| {part} | Seconds per step (range) | Ratio | Peak GiB | Seconds by phase (share of the limit) |")
    print("|---|---|---|---|---|")
    ours = fmean(_values(results["Lockstep"], "timing_s/step"))
    for name, runs in results.items():
        seconds = _values(runs, "timing_s/step")
        peak = max(run.peak_gib for run in runs)
        spread = f"{fmean(seconds):.1f} ({min(seconds):.1f}-{max(seconds):.1f})"
        print(f"| {name} | {spread} | {fmean(seconds) / ours:.2f} | {peak:.1f} | {_phases(runs, max(rates))} |")
    print(f"\nMatrix products ran at {min(rates) / 1e9:,.0f} to {max(rates) / 1e9:,.0f} GFLOP/s.")
    for name, runs in results.items():
        if name != "TRL":
            print(f"{name}: {_details(runs)}")
    print(flush=True)


def _sides(bench: Bench, part: str) -> dict[str, Callable[..., Run]]:
    ours = partial(run_lockstep, bench, part)
    if part == "ppo":
        critic = {
            f"{CRITIC}.model.enable_gradient_checkpointing": False,
            f"{CRITIC}.ppo_max_token_len_per_gpu": bench.token_budget,
        }
        return {"Lockstep": partial(ours, bench.settings(8) | critic | {"algorithm.adv_estimator": "gae"})}
    if part == "scale":
        one, ten = (bench.settings(prompts) | {f"{ROLLOUT}.n": _FILLING_SAMPLES} for prompts in (1, 10))
        return {"Lockstep": partial(ours, one), "Ten times the batch": partial(ours, ten)}
    if part == "drafts":
        settings = bench.settings(1) | {f"{ROLLOUT}.n": 2}
        drafting: dict[str, Any] = {f"{MODEL}.mtp.enable_rollout": True, f"{MODEL}.mtp.method": "ngram"}
        drafting[f"{MODEL}.mtp.num_speculative_tokens"] = 3
        return {"Lockstep": partial(ours, settings), "With drafts": partial(ours, settings | drafting)}
    if part == "agent":
        settings = bench.settings(4) | agent_settings("scripted_turns") | {f"{ROLLOUT}.n": 4}
        off = {
            f"{ROLLOUT}.enable_prefix_caching": False,
            f"{MODEL}.share_prefixes": False,
        }
        return {"Lockstep": partial(ours, settings), "No sharing or cache reuse": partial(ours, settings | off)}
    if part == "vision":
        settings = bench.vision_settings(1)
    else:
        settings = bench.settings(*PROMPTS_AND_EXAMPLES["long" if part in FAMILIES else part])
    sides: dict[str, Callable[..., Run]] = {"Lockstep": partial(ours, settings)}
    if part in FAMILIES and bench.options.baseline:  # Version 0.1.0 trains them only on the plain path.
        plain = settings | {f"{MODEL}.use_remove_padding": False}
        sides[_BASELINE] = partial(ours, plain, checkout=bench.options.baseline)
    if bench.options.no_trl:
        return sides
    peer = Peer(bench, part, settings["data.train_files"], settings["data.train_batch_size"] * SAMPLES)
    best = bench.options.trl_settings or peer.fastest_settings()
    print(f"{part}: TRL runs with {json.dumps(best)}", flush=True)
    return sides | {"TRL": partial(peer.train, best)}


def _product_rate(bench: Bench) -> float:
    dtype = torch.bfloat16 if bench.precision == "bf16" else torch.float32
    return product_rate(torch.device(bench.device), dtype, seconds=1, size=8192 if bench.device == "cuda" else 2048)


def _values(runs: Sequence[Run], name: str) -> list[float]:
    """Of the timed steps, which are all but each run's first."""
    values = []
    for run in runs:
        values += [step[name] for step in run.steps[1:] if name in step]
    return values


def _phases(runs: Sequence[Run], rate: float) -> str:
    described = []
    total = 0.0
    for phase in _PHASES:
        seconds = _values(runs, f"timing_s/{phase}")
        if seconds:
            limit = fmean(_values(runs, f"perf/tflop/{phase}") or [0]) * 1e12 / rate
            share = f" ({limit / fmean(seconds):.0%})" if limit else ""
            described.append(f"{phase} {fmean(seconds):.1f}{share}")
            total += limit
    whole = f"; limit {total:.1f} ({total / fmean(_values(runs, 'timing_s/step')):.0%})" if total else ""
    return ", ".join(described) + whole


def _details(runs: Sequence[Run]) -> str:
    def mean(name: str) -> float:
        return fmean(_values(runs, name) or [0])

    inside = sum(mean(f"timing_s/{phase}") for phase in (*_PHASES, "reward"))
    outside = 1 - inside / fmean(run.seconds_per_step for run in runs)
    return (
        f"{outside:.1%} of a step is outside generation, scoring and updates; "
        f"the first step starts after {max(run.seconds_to_start for run in runs):.0f} s; "
        f"prompts have {mean('prompt_length/mean'):.0f} tokens; the update's MFU is {mean('perf/mfu/actor'):.0%}; "
        f"the training process peaks at {max(_values(runs, 'actor/perf/cpu_memory_used_gb')):.1f} GiB of host memory."
    )
