"""The page's warnings: at which steps each symptom held, how bad it got, and the settings that bear on it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trainer.report.metrics.curves import MetricsByStep
from trainer.report.metrics.symptoms import Symptom, is_training

_MAX_STRETCHES = 6


def warnings_of(
    symptoms: Sequence[Symptom], by_step: MetricsByStep, settings: Mapping[str, str]
) -> Iterator[dict[str, Any]]:
    numbers = [step for step, metrics in by_step.items() if is_training(metrics)]
    steps = [by_step[step] for step in numbers]
    for symptom in symptoms:
        held = {}
        for end, step in enumerate(numbers, 1):
            if evidence := symptom.at(steps, end):
                held[step] = evidence
        if not held:
            continue
        worst_step, worst = max(held.items(), key=lambda item: item[1].severity)
        yield {
            "title": symptom.title,
            "steps": _in_words(list(held)),
            "ongoing": numbers[-1] in held,
            "worst_step": worst_step,
            "evidence": worst.text,
            "advice": symptom.advice,
            "settings": {key: settings[key] for key in symptom.keys if key in settings},
        }


def _in_words(steps: Sequence[int]) -> str:
    """Such as "at steps 3 to 5, 9 and 12 to 14"."""
    if len(steps) == 1:
        return f"at step {steps[0]}"
    known = set(steps)
    firsts = [step for step in steps if step - 1 not in known]
    lasts = [step for step in steps if step + 1 not in known]
    stretches = [
        str(first) if first == last else f"{first} to {last}" for first, last in zip(firsts, lasts, strict=True)
    ]
    *earlier, latest = stretches
    if len(stretches) > _MAX_STRETCHES + 1:
        earlier[_MAX_STRETCHES - 1 :] = [f"{len(stretches) - _MAX_STRETCHES:,} more stretches"]
    return f"at steps {', '.join(earlier)} and {latest}" if earlier else f"at steps {latest}"
