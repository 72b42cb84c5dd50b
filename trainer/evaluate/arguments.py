"""Evaluates models and saved steps, and compares them prompt by prompt.

python -m trainer.evaluate RUN --steps all --data FILE
python -m trainer.evaluate RUN_A RUN_B --samples 8
python -m trainer.evaluate MODEL --data FILE [key=value ...]
python -m trainer.evaluate RUN/evaluations/1 --rescore reward.custom_reward_function.path=other.py
"""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from configs.compose import DEFAULT_NAME

_OVERRIDE = re.compile(r"\+*[\w.-]+=.*|~[\w.-]+(=.*)?", re.DOTALL)


@dataclass(frozen=True)
class Arguments:
    targets: list[str]
    overrides: list[str]
    steps: list[str] | None  # Numbers, `last` or `all`.
    data: list[str]
    samples: int | None
    temperature: float | None
    k: list[int]
    rescore: bool
    output: Path | None
    config_path: str | None
    config_name: str

    @property
    def has_settings(self) -> bool:
        return bool(self.overrides) or self.config_name != DEFAULT_NAME


def parse_arguments(argv: Sequence[str] | None = None) -> Arguments:
    parser = _parser()
    parsed = vars(parser.parse_intermixed_args(argv))
    targets: list[str] = []
    overrides: list[str] = []
    for word in parsed.pop("words"):
        # The runs of a sweep have folders such as seed=1.
        is_override = _OVERRIDE.fullmatch(word) and not Path(word[:200]).is_dir()
        (overrides if is_override else targets).append(word)
    if not targets or "" in targets:
        parser.error("name a run's folder, one of its steps, a model, or saved dumps")
    return Arguments(targets, overrides, **parsed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m trainer.evaluate", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "words",
        nargs="*",
        metavar="TARGET | key=value",
        help="a run's folder, a global_step_N folder, a Hugging Face model, an earlier evaluation's folder, a dump or "
        "a folder of dumps; and the trainer's overrides, which are laid over a run's own settings",
    )
    add("--steps", type=_steps, help="all, or a list such as 0,20,last; default: 0,last, or last for several targets")
    add("--data", action="append", default=[], metavar="FILE", help="may be repeated; default: the run's validation")
    add("--samples", "-n", type=_count, metavar="N", help="responses per prompt; default: as in the run's validation")
    add("--temperature", type=float, help="default: that of validation, or of training if N greedy ones were alike")
    add("--k", type=_counts, default=[], help="further sizes for pass@k and majority@k, such as 5,10")
    add("--rescore", action="store_true", help="score saved dumps again, with the reward that the overrides give")
    add("--output", "-o", type=Path, help="where the numbered folders go; default: RUN/evaluations, or ./evaluations")
    add("--config-path", "-cp", help="the folder of your own YAML files")
    add("--config-name", "-cn", default=DEFAULT_NAME, help="a YAML file there, or recipes/NAME")
    return parser


def _steps(text: str) -> list[str]:
    words = [word.strip() for word in text.split(",")]
    if not all(re.fullmatch(r"[0-9]{1,12}|last|all", word) for word in words):
        raise argparse.ArgumentTypeError(f"give all, or a list such as 0,20,last, and not {text!r}")
    return words


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text.strip()):
        raise argparse.ArgumentTypeError(f"give a whole number from 1, and not {text!r}")
    return int(text)


def _counts(text: str) -> list[int]:
    return [_count(word) for word in text.split(",")]
