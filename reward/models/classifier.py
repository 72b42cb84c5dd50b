"""Scores a conversation with a sequence classifier."""

import math
from collections.abc import Sequence

import numpy as np

from configs.errors import LockstepError
from reward.models.replicas import Dispatcher
from reward.models.spec import RewardModelSpec
from reward.score import CannotScore, Outcome, Sample, Score, ScoreFailure, overran
from rollout.content import text_of, without_images
from rollout.prompts import Row


def chosen_label(spec: RewardModelSpec) -> int:
    label = spec.config.label
    labels = spec.labels
    if not labels:
        raise LockstepError(
            f"{spec.key}.model_path: {spec.config.model_path} is a generative model, and gives no score by itself. "
            "Give it a judge's template (reward.judge.template), or use a sequence classifier."
        )
    if label is None and len(labels) == 1:
        return 0
    if label in labels:
        return labels.index(label)
    for index in range(len(labels)):
        if label == str(index):
            return index
    raise LockstepError(
        f"{spec.key}.label must name one of the model's labels, {', '.join(labels)}, or give its index. It is {label}."
    )


def probabilities(logits: Sequence[float], independent: bool) -> list[float]:
    values = np.array(logits, np.float64)
    is_sigmoid = independent or len(values) == 1
    normalizer = np.logaddexp(0, values) if is_sigmoid else np.logaddexp.reduce(values)
    return [float(value) for value in np.exp(values - normalizer)]


class ClassifierScorer:
    """`continues_prompt`: the policy has no chat template, so its response carries on the prompt's text."""

    def __init__(self, dispatcher: Dispatcher, timeout: float, continues_prompt: bool) -> None:
        self._dispatcher = dispatcher
        self._timeout = timeout
        self._spec = dispatcher.spec
        self._label = chosen_label(self._spec)
        self._joins = continues_prompt and self._spec.tokenizer.chat_template is None

    async def score(self, row: Row, sample: Sample) -> Outcome:
        spec = self._spec
        *earlier, last = without_images(row.messages)
        response = sample.solution_str
        if self._joins:
            messages = [*earlier, {**last, "content": text_of(last) + response}]
        else:
            messages = [*earlier, last, {"role": "assistant", "content": response}]
        try:
            async with self._dispatcher.lease() as replica, self._dispatcher.time_limit(self._timeout):
                ids, truncated, _ = spec.fit(spec.encode(spec.plain(messages)))
                logits = await replica.classify(ids)
        except CannotScore as error:
            return ScoreFailure(str(error))
        except TimeoutError:
            return overran(self._timeout)
        are_finite = all(logit is not None and math.isfinite(logit) for logit in logits)
        if len(logits) != len(spec.labels) or not are_finite:
            return ScoreFailure(f"gave {logits!r:.200}, and not {len(spec.labels)} finite number(s).")
        values = logits if spec.config.output == "logit" else probabilities(logits, spec.independent_labels)
        return Score(values[self._label], truncated=truncated)
