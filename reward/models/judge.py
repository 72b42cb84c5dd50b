"""A judge: a prompt template, a generative model, and a rule that reads its verdict."""

import json
import math
import re
from pathlib import Path
from statistics import fmean
from typing import Any

from configs.errors import LockstepError
from configs.schema import JudgeConfig
from configs.user_text import as_text
from reward.models.generation import RemoteChat, ReplicaChat, Replies
from reward.models.spec import text_of
from reward.score import CannotScore, Outcome, Sample, Score, ScoreFailure, overran
from rollout.json_values import to_json_value
from rollout.prompts import Row

# Any other braces, such as those of \boxed{} or JSON, are text.
_FIELD = re.compile(r"\{(prompt|response|ground_truth|data_source|extra_info\.\w+)\}")
_ADDED_FIELDS = ("num_turns", "stop_reason", "last_reply", "turn_scores", "tool_rewards", "rollout_turns")


def _read_template(path: str) -> str:
    with as_text(Path(path).expanduser().open("rb")) as file:
        return file.read()


class JudgeRule:
    def __init__(self, config: JudgeConfig, key: str) -> None:
        self._config = config
        self._key = key
        self._pattern = re.compile(config.pattern)
        self._choices = {str(verdict).casefold(): float(score) for verdict, score in config.choices.items()}
        try:
            self._template = _read_template(config.template_path) if config.template_path else config.template or ""
        except (OSError, UnicodeError) as error:
            raise LockstepError(f"{key}.template_path: cannot read {config.template_path} as UTF-8. {error}") from None
        if "{response}" not in self._template:
            raise LockstepError(f"{key}: the template has no {{response}}, so the judge would not see the response.")

    def check_row(self, row: Row, has_custom_agent: bool = False) -> None:
        """An agent of the user's may add any field to `extra_info`."""
        for name in _FIELD.findall(self._template):
            section, _, key = name.partition(".")
            may_be_added = has_custom_agent or key in _ADDED_FIELDS
            lacks_field = section == "extra_info" and row.extra_info.get(key) is None and not may_be_added
            if lacks_field or (name == "ground_truth" and row.ground_truth is None):
                raise LockstepError(f"{row.origin}: the template of {self._key} needs {{{name}}}, which the row lacks.")

    def prompt(self, row: Row, sample: Sample, response: str) -> str:
        """One pass, so that a response cannot ask for a field such as the ground truth."""
        values: dict[str, Any] = {f"extra_info.{name}": value for name, value in sample.extra_info.items()}
        turns = [f"{message['role']}: {text_of(message)}" for message in row.messages]
        values["prompt"] = text_of(row.messages[0]) if len(turns) == 1 else "\n\n".join(turns)
        values |= {"response": response, "ground_truth": sample.ground_truth, "data_source": sample.data_source}

        def fill(field: re.Match[str]) -> str:
            if (value := to_json_value(values.get(field[1]))) is None:
                raise CannotScore(f"needs {field[0]} for its template, which this sample lacks.")
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

        return _FIELD.sub(fill, self._template)

    def score(self, replies: Replies) -> float:
        if replies.cut_off and not self._config.accept_cut_off:
            raise CannotScore(
                "was cut off, perhaps before its verdict. Raise its reward_model.rollout.response_length, "
                f"or set {self._key}.accept_cut_off=true."
            )
        return fmean(map(self.verdict, replies.texts))

    def verdict(self, reply: str) -> float:
        def unreadable(why: str) -> CannotScore:
            return CannotScore(f"gave a reply that {why}. It ends: {reply[-300:]!r}")

        if not (verdicts := self._pattern.findall(reply)):
            raise unreadable(f"{self._key}.pattern does not match")
        verdict = verdicts[-1].strip()
        if self._choices:
            if verdict.casefold() not in self._choices:
                raise unreadable(f"has none of {self._key}.choices")
            return self._choices[verdict.casefold()]
        try:
            score = float(verdict)
        except ValueError:
            score = math.nan
        if not math.isfinite(score):
            raise unreadable(f"has no number where {self._key}.pattern matches")
        lowest, highest = self._config.score_range or (score, score)
        if not lowest <= score <= highest:
            raise unreadable(f"is outside {self._key}.score_range")
        return score


class Judge:
    def __init__(self, rule: JudgeRule, chat: ReplicaChat | RemoteChat, timeout: float) -> None:
        self._rule, self._chat, self._timeout = rule, chat, timeout

    async def score(self, row: Row, sample: Sample) -> Outcome:
        extras = {}
        try:
            prompt = self._rule.prompt(row, sample, self._chat.plain(sample.solution_str))
            replies = await self._chat.ask(prompt, self._timeout)
            extras["judge_replies"] = replies.texts
            return Score(self._rule.score(replies), extras, replies.truncated)
        except CannotScore as error:
            return ScoreFailure(str(error), extras=extras)
        except TimeoutError:
            return overran(self._timeout)
