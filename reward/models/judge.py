"""A judge: a prompt template, a generative model, and a rule that reads its verdict."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from configs.errors import LockstepError
from configs.schema import JudgeConfig
from configs.user_text import as_text
from reward.models.generation import RemoteChat, ReplicaChat, Replies
from reward.models.verdicts import VerdictReader
from reward.score import CannotScore, Outcome, Sample, Score, ScoreFailure, overran
from rollout.content import Content, image_part, joined, text_of
from rollout.json_values import to_json_value
from rollout.markers import defused, split_markers
from rollout.prompts import Row

# Any other braces, such as those of \boxed{} or JSON, are text.
_FIELD = re.compile(r"\{(prompt|response|ground_truth|data_source|extra_info\.\w+)\}")
_IMAGES = "{images}"
_ADDED_FIELDS = ("num_turns", "stop_reason", "last_reply", "turn_scores", "tool_rewards", "rollout_turns")


def _read_template(config: JudgeConfig, key: str) -> str:
    if not config.template_path:
        return config.template or ""
    try:
        with as_text(Path(config.template_path).expanduser().open("rb")) as file:
            return file.read()
    except (OSError, UnicodeError) as error:
        raise LockstepError(f"{key}.template_path: cannot read {config.template_path} as UTF-8. {error}") from None


class JudgeRule:
    def __init__(self, config: JudgeConfig, key: str) -> None:
        self._config = config
        self._key = key
        self._verdicts = VerdictReader(config, key)
        self._template = _read_template(config, key)
        if "{response}" not in self._template:
            raise LockstepError(f"{key}: the template has no {{response}}, so the judge would not see the response.")

    @property
    def fields(self) -> list[str]:
        return _FIELD.findall(self._template)

    @property
    def shows_images(self) -> bool:
        return _IMAGES in self._template

    @property
    def response_copies(self) -> int:
        return sum(name in ("response", "extra_info.last_reply") for name in self.fields)

    def check_row(self, row: Row, has_custom_agent: bool = False) -> None:
        """An agent of the user's may add any field to `extra_info`."""
        for name in self.fields:
            if _lacks_field(row, name, has_custom_agent):
                raise LockstepError(f"{row.origin}: the template of {self._key} needs {{{name}}}, which the row lacks.")

    def prompt(self, row: Row, sample: Sample, plain: Callable[[str], str] = defused) -> Content:
        """One pass, so that a response cannot ask for a field such as the ground truth."""

        def fill(field: re.Match[str]) -> str:
            text = _text_of_field(field[1], row, sample)
            if text is None:
                raise CannotScore(f"needs {field[0]} for its template, which this sample lacks.")
            # Quoted by the judge, the end of a thought would hide the verdict before it.
            return split_markers(plain(text), ["</think>"], " ")

        return self._filled(row, fill)

    def prompt_without_response(self, row: Row) -> Content:
        """As much of it as is known before the session."""
        sample = Sample(row.data_source, "", row.ground_truth, dict(row.extra_info))
        return self._filled(row, lambda field: _text_of_field(field[1], row, sample) or "")

    def _filled(self, row: Row, fill: Callable[[re.Match[str]], str]) -> Content:
        first, *others = (_FIELD.sub(fill, piece) for piece in self._template.split(_IMAGES))
        pieces: list[Content] = [first]
        for text in others:
            pieces += [[image_part(picture) for picture in row.pictures], text]
        return joined(pieces)

    def score(self, replies: Replies, response: str) -> float:
        if replies.cut_off and not self._config.accept_cut_off:
            raise CannotScore(
                "was cut off, perhaps before its verdict. Raise its reward_model.rollout.response_length, "
                f"or set {self._key}.accept_cut_off=true."
            )
        return fmean(self.verdict(reply, response) for reply in replies.texts)

    def verdict(self, reply: str, response: str = "") -> float:
        return self._verdicts.read(reply, response)


def _lacks_field(row: Row, name: str, has_custom_agent: bool) -> bool:
    if name == "ground_truth":
        return row.ground_truth is None
    section, _, key = name.partition(".")
    may_be_added = has_custom_agent or key in _ADDED_FIELDS
    return section == "extra_info" and row.extra_info.get(key) is None and not may_be_added


def _text_of_field(name: str, row: Row, sample: Sample) -> str | None:
    if name == "prompt":
        return _text_of_prompt(row)
    value = to_json_value(_value_of_field(name, sample))
    if isinstance(value, str | None):
        return value
    return json.dumps(value, ensure_ascii=False)


def _text_of_prompt(row: Row) -> str:
    if len(row.messages) == 1:
        return text_of(row.messages[0])
    return "\n\n".join(f"{message['role']}: {text_of(message)}" for message in row.messages)


def _value_of_field(name: str, sample: Sample) -> Any:
    if name.startswith("extra_info."):
        return sample.extra_info.get(name.removeprefix("extra_info."))
    values = {"response": sample.solution_str, "ground_truth": sample.ground_truth, "data_source": sample.data_source}
    return values[name]


class Judge:
    def __init__(self, rule: JudgeRule, chat: ReplicaChat | RemoteChat, timeout: float) -> None:
        self._rule = rule
        self._chat = chat
        self._timeout = timeout

    async def score(self, row: Row, sample: Sample) -> Outcome:
        extras = {}
        try:
            prompt = self._rule.prompt(row, sample, self._chat.plain)
            replies = await self._chat.ask(prompt, self._timeout)
            extras["judge_replies"] = replies.texts
            return Score(self._rule.score(replies, sample.solution_str), extras, replies.truncated)
        except CannotScore as error:
            return ScoreFailure(str(error), extras=extras)
        except TimeoutError:
            return overran(self._timeout)
