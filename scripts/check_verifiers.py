"""Scores the reference answers of parquet files in verl's format against themselves and against each other."""

import argparse
import importlib
import logging
import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq

from reward.verifiers import symbolic, symbolic_process
from reward.verifiers.equality import read_truth
from reward.verifiers.registry import verifier_for
from reward.verifiers.spelling import canonical

_RESPONSES = {
    "reward.verifiers.gsm8k": "So that is all.\n#### {}",
    "reward.verifiers.boxed": "So the result is $\\boxed{{{}}}$.",
    "reward.verifiers.numina": "So the result is $\\boxed{{{}}}$.",
    "reward.verifiers.dapo": "So that is all.\nAnswer: {}",
}


@dataclass(frozen=True)
class Trial:
    """Pairs of an answer and a truth, by outcome."""

    accepted: list[tuple[str, str]]
    rejected: list[tuple[str, str]]
    cpu_seconds: float


def check(path: Path, seed: int = 0) -> dict[str, Trial]:
    rows = pq.read_table(path, columns=["data_source", "reward_model"]).to_pylist()
    modules = [verifier_for(row["data_source"]) or "" for row in rows]
    if unknown := {row["data_source"] for row, module in zip(rows, modules, strict=True) if module not in _RESPONSES}:
        raise SystemExit(f"{path}: no mathematical verifier covers {sorted(unknown)}.")
    truths = [row["reward_model"]["ground_truth"] for row in rows]
    texts = [truth if isinstance(truth, str) else read_truth(truth) for truth in truths]
    if len(set(texts)) < 2:
        raise SystemExit(f"{path}: the check needs two different answers.")
    generator = random.Random(seed)
    others = [_another(text, texts, generator) for text in texts]

    def scores_one(row: int, answer: str) -> bool:
        response = _RESPONSES[modules[row]].format(answer)
        return bool(importlib.import_module(modules[row]).compute_score(response, truths[row])["score"] == 1)

    def parses_to_the_same_value(row: int, answer: str) -> bool:
        """No comparison of texts, and no fast path for numbers."""
        return symbolic.equal_values(canonical(answer), read_truth(truths[row]))

    return {
        "self": _run(scores_one, texts, texts),
        "self, by math-verify's values alone": _run(parses_to_the_same_value, texts, texts),
        "another row's answer": _run(scores_one, others, texts),
    }


def _another(text: str, texts: list[str], generator: random.Random) -> str:
    while (other := generator.choice(texts)) == text:
        pass
    return other


def _run(accepts: Callable[[int, str], bool], answers: list[str], truths: list[str]) -> Trial:
    accepted: list[tuple[str, str]] = []
    rejected: list[tuple[str, str]] = []
    start = _cpu_seconds()
    for row, pair in enumerate(zip(answers, truths, strict=True)):
        (accepted if accepts(row, pair[0]) else rejected).append(pair)
    return Trial(accepted, rejected, _cpu_seconds() - start)


def _cpu_seconds() -> float:
    symbolic_process.stop()  # A child's time is counted once it has ended.
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="of the pairing of rows")
    arguments = parser.parse_args()
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own timeout is off.
    for path in arguments.files:
        print(path)
        for name, trial in check(path, arguments.seed).items():
            hits = len(trial.accepted)
            total = len(trial.accepted) + len(trial.rejected)
            speed = total / trial.cpu_seconds
            print(f"  {name}: {hits} of {total} score 1 ({hits / total:.2%}), {speed:,.0f} samples per CPU-second")
            for answer, truth in trial.rejected if name.startswith("self") else trial.accepted:
                print(f"      answer {answer}    truth {truth}")


if __name__ == "__main__":
    main()
