"""Makes the calls of a user's function. Only what it takes travels to its process."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from reward.calls.signature import BATCH_NAMES, SESSION_NAMES, TRL_NAMES, VERL_NAMES, Signature
from reward.calls.trl_support import TrainerState
from reward.score import Call
from reward.scoring import Moment, Scoring
from rollout.content import images_in, with_images_changed, with_pictures_as
from rollout.messages import Message, for_template
from workers.media.picture import Picture

_NOT_FOR_TRL = ("prompt", "completion", *TRL_NAMES)  # Its trainer passes no column of these names.
ROW_NAMES = ("data_source", "ground_truth", "extra_info")  # A TRL function may name them as if they were columns.


class _Group:
    def __init__(self, scorings: Sequence[Scoring]) -> None:
        self.scorings = scorings

    @functools.cached_property
    def members(self) -> list[dict[str, Any]]:
        return [_member(scoring) for scoring in self.scorings]


@dataclass(frozen=True)
class Caller:
    signature: Signature
    columns: Collection[str]  # Of all the run's rows. One that a row lacks is None there.
    takes_whole_batch: bool

    def calls(self, groups: Sequence[Sequence[Scoring]]) -> list[Call]:
        """Their outcomes, end to end, are those of the groups' sessions."""
        by_group = [self._arguments_of(_Group(scorings)) for scorings in groups]
        samples = [arguments for group in by_group for arguments in group]
        moment = groups[0][0].moment
        if self.takes_whole_batch:
            return [self._with_lists(samples, moment)]
        if self.signature.style == "trl":
            return [self._with_lists(group, moment) for group in by_group]
        return [Call(arguments) for arguments in samples]

    @functools.cached_property
    def passed_columns(self) -> list[str]:
        signature = self.signature
        if signature.style == "trl":
            return [name for name in self.columns if signature.takes(name) and name not in _NOT_FOR_TRL]
        taken = (*VERL_NAMES, *BATCH_NAMES, *SESSION_NAMES)
        return [name for name in self.columns if signature.asks_for(name) and name not in taken]

    def _arguments_of(self, group: _Group) -> list[dict[str, Any]]:
        asked = [name for name in SESSION_NAMES if self.signature.asks_for(name) and name not in self.passed_columns]
        has_pictures = any(map(_pictures_of, group.scorings))
        samples = []
        for place, scoring in enumerate(group.scorings):
            arguments = self._for_trl(scoring) if self.signature.style == "trl" else self._for_verl(scoring)
            arguments |= {name: _session_value(name, group, place) for name in asked}
            arguments |= {name: scoring.row.columns.get(name, arguments.get(name)) for name in self.passed_columns}
            if has_pictures or scoring.row.pictures or scoring.session.prompt:
                arguments = with_pictures_as(arguments, lambda picture: picture.opened_on_arrival)
            samples.append(arguments)
        return samples

    def _for_verl(self, scoring: Scoring) -> dict[str, Any]:
        ending = "s" if self.signature.style == "batch" else ""
        fields = filter(self.signature.takes_from_sample, VERL_NAMES)
        return {field + ending: getattr(scoring.sample, field) for field in fields}

    def _for_trl(self, scoring: Scoring) -> dict[str, Any]:
        is_text = scoring.row.is_plain_text
        offered: dict[str, Callable[[], Any]] = {
            "prompts": lambda: _prompt(scoring)[-1]["content"] if is_text else _prompt(scoring),
            "completions": lambda: scoring.session.answer if is_text else _messages(scoring),
            "completion_ids": lambda: list(scoring.session.final.response_ids),
            "environments": lambda: scoring.session.environment,
        }
        if not scoring.moment.has_token_ids:
            del offered["completion_ids"]
        arguments = {name: value() for name, value in offered.items() if self.signature.takes(name)}
        return arguments | {name: getattr(scoring.row, name) for name in ROW_NAMES if self.signature.asks_for(name)}

    def _with_lists(self, samples: Sequence[dict[str, Any]], moment: Moment) -> Call:
        arguments: dict[str, Any] = {}
        for name in samples[0]:
            arguments[name] = [sample[name] for sample in samples]
        if self.signature.style == "trl":
            if not any(arguments.get("environments", ())) and "environments" not in self.signature.required:
                arguments.pop("environments", None)
            if self.signature.takes("trainer_state"):
                arguments["trainer_state"] = _trainer_state(moment)
        return Call(arguments, len(samples))


def _session_value(name: str, group: _Group, place: int) -> Any:
    scoring = group.scorings[place]
    final = scoring.session.final
    values: dict[str, Callable[[], Any]] = {
        "prompt": lambda: _prompt(scoring),
        "messages": lambda: _messages(scoring),
        "columns": lambda: dict(scoring.row.columns),
        "images": lambda: images_in(_prompt(scoring)),
        "step": lambda: scoring.moment.step,
        "split": lambda: "val" if scoring.moment.validating else "train",
        "num_tokens": lambda: len(final.response_ids),
        "response_ids": lambda: list(final.response_ids),
        "response_mask": lambda: list(final.loss_mask),
        "group": lambda: list(group.members),  # A function may take its own session out.
        "group_index": lambda: place,
        "environment": lambda: scoring.session.environment,
    }
    return values[name]()


def _pictures_of(scoring: Scoring) -> dict[str, Picture]:
    """Its session's, by the names that its messages have for them."""
    return {ref.picture.name: ref.picture for output in scoring.session.trajectories for ref in output.media}


def _member(scoring: Scoring) -> dict[str, Any]:
    session = scoring.session
    return {
        "solution_str": session.answer,
        "messages": _messages(scoring),
        "num_tokens": len(session.final.response_ids),
        "stop_reason": session.stop_reason.strip(),
    }


def _prompt(scoring: Scoring) -> list[Message]:
    return for_template(scoring.session.prompt or scoring.row.messages)


def _messages(scoring: Scoring) -> list[Message]:
    pictures = _pictures_of(scoring)
    return with_images_changed(
        for_template(scoring.session.messages), lambda part: pictures.get(part["image"], part["image"])
    )


def _trainer_state(moment: Moment) -> TrainerState:
    done = moment.step if moment.validating else moment.step - 1
    last = max(moment.length.last_step, moment.step, 1)
    per_epoch = max(moment.length.steps_per_epoch, 1)
    return TrainerState(done, last, done / per_epoch, math.ceil(last / per_epoch))
