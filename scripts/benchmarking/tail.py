"""The modes of `rollout.long_tail`: on responses of log-normal length, and on the arithmetic recipe."""

import math
import random
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any

import torch
import transformers

from configs.sections import ACTOR, MODEL, ROLLOUT
from scripts.benchmarking.curves import ACCURACY, SEEDS
from scripts.benchmarking.models import save_tokenizer
from scripts.benchmarking.running import Run, run_lockstep
from scripts.benchmarking.workloads import USER_CODE, WORDS, Bench
from trainer.prepare.rows import asking, write_rows

MODES = ("wait", "defer", "partial")
_PROMPTS = 16
_SAMPLES = 4
_STEPS = 30
_LIMIT = 1024
_LOG_LENGTHS = NormalDist(math.log(64), 1)
_PROMPT_TOKENS = 8
_VOCABULARY = 512
_WIDTH = 64
_LARGEST_LOGIT = 12.0


def compare_steps(bench: Bench) -> None:
    """Each mode trains on every prompt of one epoch."""
    rows = bench.folder / "tail.jsonl"
    draws = random.Random(0)
    prompts = [" ".join(draws.choices(WORDS, k=_PROMPT_TOKENS)) for _ in range(_PROMPTS * _STEPS)]
    write_rows(rows, "digits", [(asking(text), "") for text in prompts])
    settings: dict[str, Any] = {
        f"{MODEL}.path": save_long_tailed_model(bench.folder / "long-tailed"),
        f"{MODEL}.enable_gradient_checkpointing": False,
        f"{ACTOR}.optim.lr": 0,  # So that every step has the same distribution of lengths.
        f"{ROLLOUT}.n": _SAMPLES,
        "algorithm.adv_estimator": "grpo",
        "data.train_files": rows,
        "data.train_batch_size": _PROMPTS,
        "data.max_response_length": _LIMIT,
        "reward.custom_reward_function.path": USER_CODE,
        "trainer.device": bench.device,
        "trainer.n_gpus_per_node": 1,
        "trainer.precision": "fp32",
        "trainer.total_epochs": 1,
    }
    runs = {mode: run_lockstep(bench, mode, settings | {f"{ROLLOUT}.long_tail.mode": mode}) for mode in MODES}
    print("\n| Mode | Decoding steps | Fewer | Seconds to generate | In all | Mean trained length | Thrown away |")
    print("|---|---|---|---|---|---|---|")
    for mode, run in runs.items():
        steps = _total(run, "rollout/decoding_steps")
        length = fmean(step["response_length/mean"] for step in run.steps)
        bias = length / fmean(step["response_length/mean"] for step in runs["wait"].steps) - 1
        thrown_away = _total(run, "rollout/long_tail/discarded_tokens") / _total(run, "training/generated_tokens")
        print(
            f"| {mode} | {steps:,.0f} | {_total(runs['wait'], 'rollout/decoding_steps') / steps:.2f} "
            f"| {_total(run, 'timing_s/gen'):.1f} | {_total(run, 'timing_s/step'):.1f} "
            f"| {length:.1f} ({bias:+.1%}) | {thrown_away:.0%} |"
        )


def compare_accuracy(bench: Bench) -> None:
    settings = {
        f"{MODEL}.path": bench.model,
        "data.max_response_length": 64,
        "trainer.precision": bench.precision,
        "trainer.val_before_train": False,
        "trainer.test_freq": 100,  # At the end alone.
    }
    print("\n| Seed | Mode | Accuracy | Decoding steps |\n|---|---|---|---|")
    for seed in SEEDS:
        for mode in MODES:
            own = {f"{ROLLOUT}.long_tail.mode": mode, "trainer.seed": seed}
            run = run_lockstep(bench, mode, settings | own, "--config-name=recipes/arithmetic_grpo")
            steps = _total(run, "rollout/decoding_steps")
            print(f"| {seed} | {mode} | {run.steps[-1][ACCURACY]:.1%} | {steps:,.0f} |", flush=True)


def save_long_tailed_model(folder: Path) -> str:
    """A GPT-2 whose chance of ending follows from the position alone, such that its lengths are log-normal.

    Its blocks run, but add nothing. A position's embedding is a point on a circle, which the last norm leaves in its
    place, and the end token's logit is one of that point's coordinates.
    """
    save_tokenizer(folder, _VOCABULARY)
    positions = _PROMPT_TOKENS + _LIMIT
    sizes = {"vocab_size": _VOCABULARY, "n_positions": positions, "n_embd": _WIDTH, "n_layer": 2, "n_head": 2}
    config = transformers.AutoConfig.for_model(
        "gpt2", **sizes, tie_word_embeddings=False, eos_token_id=0, bos_token_id=0
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    logits = [_ending_logit(max(position - _PROMPT_TOKENS + 2, 1)) for position in range(positions)]
    across = (torch.tensor(logits) / _LARGEST_LOGIT).clamp(-1, 1)
    up = (1 - across**2).sqrt()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if any(part in name for part in ("wte", "wpe", "c_proj", "lm_head")):
                weight.zero_()
        model.transformer.wpe.weight[:, :4] = torch.stack([across, -across, up, -up], dim=1)
        model.lm_head.weight[0, 0] = _LARGEST_LOGIT / math.sqrt(_WIDTH / 2)
    model.save_pretrained(folder)
    return str(folder)


def _ending_logit(length: int) -> float:
    """For that token of a response. Every other token has logit 0."""
    before = _LOG_LENGTHS.cdf(math.log(length - 1)) if length > 1 else 0.0
    chance = (_LOG_LENGTHS.cdf(math.log(length)) - before) / (1 - before)
    return math.log(chance / (1 - chance) * (_VOCABULARY - 1))


def _total(run: Run, name: str) -> float:
    return sum(step.get(name, 0) for step in run.steps)
