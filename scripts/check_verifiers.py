"""Scores the truths of parquet files in verl's format against themselves, each other, and generated variants."""

import argparse
import ast
import importlib
import random
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from reward.verifiers.equality import read_truths
from reward.verifiers.registry import verifier_for

_RESPONSES = {
    "reward.verifiers.gsm8k": "So that is all.\n#### {}",
    "reward.verifiers.boxed": "So the result is $\\boxed{{{}}}$.",
    "reward.verifiers.numina": "So the result is $\\boxed{{{}}}$.",
    "reward.verifiers.dapo": "So that is all.\nAnswer: {}",
}
_RIGHT = ("self", "generated equivalents")

# The variants are rewrites of a truth's text, and share no code with the verifiers.
_Rewrite = tuple[str, str | Callable[[re.Match[str]], str]]

_NUMBER = r"-?\d+(?:\.\d+)?"
_FRACTION = r"\\[dt]?frac\{(\d+)\}\{(\d+)\}"
_FIRST_AND_REST = r"^([^,()\[\]]+),(?! ?\\!|\d{3}\b|\})([^()\[\]]+)$"
_UNIT = r"(?<=[\d}]) ?\\(?:text|mbox) ?\{ ?(?!and|or|OR|[ap]\.m)[a-z .]+\}(?:\^\d)?$"


def _decimal(found: re.Match[str]) -> str:
    value = Fraction(int(found[2]), int(found[3]) or 1)
    return f"{found[1]}{float(value)}" if 1000 % value.denominator == 0 and value < 10**9 else found[0]


def _terms_swapped(found: re.Match[str]) -> str:
    is_whole = all(found[1].count(left) == found[1].count(right) for left, right in ("{}", "()", "[]"))
    return f"{found[2].removeprefix('+')} + {found[1]}" if is_whole else found[0]


def _plus_one(found: re.Match[str]) -> str:
    return str((int(found[0]) + 1) % 10 or 8)


_EQUIVALENTS: dict[str, _Rewrite] = {
    "spaced": (r" ?([+=]|(?<!\\),(?! ?\\!|\d{3}\b|\})) ?", r" \1 "),
    "unspaced": (r"(?<![A-Za-z\\,]) (?![A-Za-z\d])", ""),
    "full stop": (r"(?<![.,])$", "."),
    "named": (r"^(?=[-\d]|\\frac|\\sqrt)(?!.*(?:[=<>,:]|\\[lg]e|text))", "z = "),
    "unnamed": (r"^[a-z](?:\([a-z]\))? ?= ?(?!.*=)", ""),
    "dfrac": (r"\\frac", r"\\dfrac"),
    "sized brackets": (r"(?<!left)\(([^()]*)(?<!right)\)", r"\\left(\1\\right)"),
    "plain brackets": (r"\\left|\\right", ""),
    "short fraction": (r"\\frac\{(\d|\\pi)\}\{(\d)\}", r"\\frac \1\2"),
    "long fraction": (r"\\[dt]?frac ?(\d)(\d)", r"\\frac{\1}{\2}"),
    "short root": (r"\\sqrt ?\{(\d)\}", r"\\sqrt\1"),
    "braced power": (r"\^(\w)", r"^{\1}"),
    "slash": (rf"^(-?){_FRACTION}$", r"\1\2/\3"),
    "fraction for a slash": (r"^(-?)(\d+)/(\d+)$", r"\1\\frac{\2}{\3}"),
    "sign in the numerator": (rf"^-{_FRACTION}$", r"\\frac{-\1}{\2}"),
    "decimal": (rf"^(-?){_FRACTION}$", _decimal),
    "fraction for a decimal": (r"^-?\d*\.\d{1,3}$", lambda found: str(Fraction(found[0]))),
    "improper fraction": (rf"^(\d+) ?{_FRACTION}$", lambda m: str(int(m[1]) + Fraction(int(m[2]), int(m[3])))),
    "point zero": (r"^-?\d+$", r"\g<0>.0"),
    "no point zero": (r"^(-?\d+)\.0$", r"\1"),
    "thousands marks": (r"^[1-9]\d{3,}$", lambda found: f"{int(found[0]):,}".replace(",", "{,}")),
    "no thousands marks": (r"(?<=\d)(?:,\\! ?|\{,\})(?=\d{3})", ""),
    "power of ten": (rf"^({_NUMBER})e(-?\d+)$", r"\1 \\times 10^{\2}"),
    "e notation": (rf"^({_NUMBER}) ?\\times 10\^\{{?(-?\d+)\}}?$", r"\1e\2"),
    "written out": (rf"^{_NUMBER}e-?\d$", lambda found: f"{Decimal(found[0]):f}"),
    "with a unit": (rf"^{_NUMBER}$", r"\g<0> \\text{ units}"),
    "without its unit": (rf"{_UNIT}|\^\{{?\\circ\}}?$|\\?%$|^\\\$", ""),
    "degree sign": (r"\^\{\\circ\}|\^\\circ", "°"),
    "without text": (r"^\\(?:text|mbox)\{([^{}]*)\}$", r"\1"),
    "root under the root": (r"^(\d+) ?\\sqrt ?\{(\d+)\}$", lambda m: rf"\sqrt{{{int(m[1]) ** 2 * int(m[2])}}}"),
    "root in the divisor": (
        r"^\\frac\{(\d*) ?\\sqrt\{(\d+)\}\}\{\2\}$",
        lambda m: rf"\frac{{{m[1] or 1}}}{{\sqrt{{{m[2]}}}}}",
    ),
    "factor in front": (r"^(-?)\\frac\{(\d+) ?(\\pi|\\sqrt\{\d+\})\}\{(\d+)\}$", r"\1\\frac{\2}{\4} \3"),
    "terms swapped": (
        r"^(?!.*(?:[=<>,]|\\[lg]e|text|matrix|floor|ceil|\de-))(.*[\w})]) ?([+-][^+-]+?)\.?$",
        _terms_swapped,
    ),
    "sides swapped": (r"^([^=,]+)=([^=,]+)$", r"\2 = \1"),
    "intervals swapped": (r"^(.+)\\cup(?![a-z])(.+?)\.?$", r"\2 \\cup \1"),
}
_NEAR_MISSES: dict[str, _Rewrite] = {
    "first digit": (r"^(\D*)(\d)", lambda found: found[1] + str(int(found[2]) % 9 + 1)),
    "last digit": (r"\d(?=\D*$)", _plus_one),
    "sign": (r"^(?=[1-9]|0\.\d*[1-9]|\\d?frac|\\sqrt)|^-", lambda found: "" if found[0] else "-"),
    "plus for minus": (r"^([^-]*[\w})] ?)-", r"\1+"),
    "ten times": (r"^-?[1-9]\d*$", r"\g<0>0"),
    "slightly more": (r"^-?\d+$", r"\g<0>.0000001"),
    "upside down": (r"\\[dt]?frac\{(\d+)\}\{(?!\1\})(\d+)\}", r"\\frac{\2}{\1}"),
    "hedge": (rf"^{_NUMBER}$", r"\g<0> \\text{ or } 987654"),
    "millions": (r"^[1-9]\d*$", r"\g<0> million"),
    "false equation": (rf"^{_NUMBER}$", r"987654 = \g<0>"),
    "not worked out": (r"^[1-9]\d+$", lambda found: f"{int(found[0]) - 3} + 3"),
    "coordinates swapped": (r"^\(([^(),]+), ?+(?!\1\))([^(),]+)\)$", r"(\2, \1)"),
    "other end": (r"^(.*,.*)\]$", r"\1)"),
    "item left out": (_FIRST_AND_REST, r"\2"),
    "item repeated": (_FIRST_AND_REST, r"\1, \1, \2"),
    "other unit": (r"(\\(?:text|mbox) ?\{[a-z ]*)\b(?:cm|feet|inches|miles|meters|hours|days|dollars)\b", r"\1km"),
    "other variable": (r"(?<![\\A-Za-z])[xnt](?![A-Za-z])", "w"),
    "letters swapped": (r"^(\\text\{)?([A-Za-z])(?!\2)([A-Za-z])([A-Za-z]{2,}\}?)$", r"\1\3\2\4"),
    "right side alone": (r"^[^=,]*[+-][^=,]*= ?(-?\d+)$", r"\1"),
}


def _rewritten(truth: str, rewrites: dict[str, _Rewrite]) -> dict[str, str]:
    """By the name of each rewrite that changes this truth."""
    text = re.sub(r"(?<!\\)\$", "", re.sub(r"\$,\$", ", ", truth)).strip()
    variants = {name: re.sub(pattern, replacement, text) for name, (pattern, replacement) in rewrites.items()}
    return {name: variant for name, variant in variants.items() if variant != text}


@dataclass(frozen=True)
class Problem:
    module: str
    question: str
    truth: Any
    text: str  # Of a truth with several forms, the first.

    def accepts(self, answer: str) -> bool:
        response = _RESPONSES[self.module].format(answer)
        return bool(importlib.import_module(self.module).compute_score(response, self.truth, self.question)["acc"])


@dataclass(frozen=True)
class Case:
    problem: Problem
    answer: str
    kind: str = ""


@dataclass(frozen=True)
class Trial:
    accepted: list[Case]
    rejected: list[Case]


def check(path: Path, seed: int = 0, source: str | None = None) -> dict[str, Trial]:
    """Variants are made of each distinct truth, and scored with the first question that has it."""
    problems = read_problems(path, source)
    distinct = list({problem.text: problem for problem in reversed(problems)}.values())
    if len(distinct) < 2:
        raise SystemExit(f"{path}: the check needs two different answers.")
    generator = random.Random(seed)
    return {
        "self": _run(Case(problem, problem.text) for problem in problems),
        "another row's answer": _run(Case(each, _another(each, problems, generator)) for each in problems),
        "generated equivalents": _run(_variants(distinct, _EQUIVALENTS)),
        "generated near misses": _run(_variants(distinct, _NEAR_MISSES)),
    }


def read_problems(path: Path, source: str | None = None) -> list[Problem]:
    """Rows with an empty truth are counted and left out."""
    problems = []
    rows = pq.read_table(path, columns=["data_source", "prompt", "reward_model"]).to_pylist()
    for number, row in enumerate(rows, 1):
        module = verifier_for(source or row["data_source"]) or ""
        if module not in _RESPONSES:
            raise SystemExit(f"{path}: no mathematical verifier covers {source or row['data_source']!r}. Set --source.")
        truth = row["reward_model"]["ground_truth"]
        try:
            if read_truths(truth):
                problems.append(Problem(module, row["prompt"][-1]["content"], truth, _first_text(truth)))
        except ValueError as error:
            raise SystemExit(f"{path}, row {number}: {error}") from None
    if len(problems) < len(rows):
        print(f"  {len(rows) - len(problems)} of {len(rows)} rows have an empty truth, and are left out")
    return problems


def _first_text(truth: Any) -> str:
    if isinstance(truth, str) and truth.startswith(("['", '["')):
        truth = ast.literal_eval(truth)
    return " ".join(str(truth[0] if isinstance(truth, list) else truth).split())


def _another(problem: Problem, problems: list[Problem], generator: random.Random) -> str:
    while True:
        other = generator.choice(problems).text
        if other != problem.text:
            return other


def _variants(problems: list[Problem], rewrites: dict[str, _Rewrite]) -> Iterable[Case]:
    for problem in problems:
        for kind, answer in _rewritten(problem.text, rewrites).items():
            # GSM8K's line holds a number, and no equation.
            if not (problem.module.endswith("gsm8k") and kind == "named"):
                yield Case(problem, answer, kind)


def _run(cases: Iterable[Case]) -> Trial:
    trial = Trial([], [])
    for case in cases:
        if case.problem.accepts(case.answer):
            trial.accepted.append(case)
        else:
            trial.rejected.append(case)
    return trial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="of the pairing of rows")
    parser.add_argument("--source", help="score every row as this data_source, such as HuggingFaceH4/MATH-500")
    arguments = parser.parse_args()
    for path in arguments.files:
        print(path)
        for name, trial in check(path, arguments.seed, arguments.source).items():
            hits = len(trial.accepted)
            total = hits + len(trial.rejected)
            print(f"  {name}: {hits} of {total} score 1 ({hits / max(total, 1):.2%})")
            mistakes = trial.rejected if name in _RIGHT else trial.accepted
            for case in mistakes:
                print(f"      answer {case.answer}    truth {case.problem.text}    {case.kind}".rstrip())


if __name__ == "__main__":
    main()
