"""Gives each key that a user has set its answer from the table."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from configs.keys import KEYS, describe_unknown, is_known
from configs.leaves import Leaves, over_defaults, renamed
from configs.verl.answers import Acts, Answer, NoEffect, NotBuilt, among
from configs.verl.sft_table import SFT_DEFAULTS, SFT_TABLE
from configs.verl.table import TABLE


@dataclass
class Translation:
    leaves: Leaves = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    spellings: dict[str, str] = field(default_factory=dict)  # The user's for a key, where it takes the same values.


def answer_for(key: str, value: Any, table: Sequence[Answer] = TABLE) -> Answer | None:
    return next((answer for answer in table if answer.covers(key, value)), None)


def translate(given: Leaves) -> Translation:
    return _Translator(given).run()


def _is_unset(value: Any) -> bool:
    return value in (None, {})


def _is_empty_section(key: str, value: Any) -> bool:
    return _is_unset(value) and any(answer.is_below(key) for answer in TABLE)


def _needs_resolving(key: str, text: str, table: Sequence[Answer]) -> bool:
    """Whether it has a reference to a key that will not be there any more, or one that the table has to see through."""
    if "${" not in text:
        return False
    if answer_for(key, text, table) is not None:
        return True
    for reference in text.split("${")[1:]:
        target = reference.removeprefix("oc.select:").partition(",")[0].partition("}")[0]
        is_resolver = ":" in target
        if not is_resolver and not is_known(target):
            return True
    return False


class _Translator:
    def __init__(self, given: Leaves) -> None:
        self._given = given
        self._result = Translation()
        self._as_written = functools.cache(lambda: over_defaults(given))
        self._origins: dict[str, str] = {}  # For each key that is set, how the user spelled it.
        is_supervised = given.get("trainer.supervised") is True
        rows = [*SFT_TABLE, *TABLE] if is_supervised else TABLE
        self._table = [row for row in rows if not row.without or not self._is_on(row.without)]
        self._implied: Leaves = dict(SFT_DEFAULTS) if is_supervised else {}
        self._winning: Leaves = {}
        self._to_convert: list[tuple[str, Acts, str, Any]] = []
        self._listed: dict[tuple[type, str], list[str]] = defaultdict(list)

    def run(self) -> Translation:
        result = self._result
        for key, value in self._given.items():
            names_verls_class = key.endswith("_target_") and str(value).startswith("verl.")
            if value != "???" and not names_verls_class:
                self._place(key, key, value)
        for origin, answer, key, value in self._to_convert:
            self._convert(origin, answer, key, value)
        result.leaves = self._implied | result.leaves | self._winning
        for (kind, why), keys in self._listed.items():
            if kind is NotBuilt:
                result.problems.append(
                    f"Refused, as it would change results and is not built: {', '.join(keys)}: {why}."
                )
            else:
                result.notices.append(f"No effect: {', '.join(keys)}: {why}.")
        return result

    def _is_on(self, key: str) -> bool:
        """Supervised training has the model's keys at the root."""
        return bool(self._given.get(key) or self._given.get(key.removeprefix("actor_rollout_ref.")))

    def _place(self, origin: str, key: str, value: Any) -> None:
        if key == "trainer.logger" and isinstance(value, list):
            self._place_loggers(origin, key, value)
            return
        if _needs_resolving(key, str(value), self._table):
            value = self._resolved(origin, value)
        answer = answer_for(key, value, self._table)
        if answer is None:
            self._keep(origin, key, value)
        elif _is_unset(value):
            return
        elif isinstance(answer, Acts):
            self._move(origin, answer, key, value)
        elif isinstance(answer, NoEffect | NotBuilt):
            self._list(origin, answer, key, value)

    def _place_loggers(self, origin: str, key: str, names: list[Any]) -> None:
        """Each of the list gets its own answer."""
        ours = []
        for name in names:
            if answer_for(key, name):
                self._place(origin, key, name)
            else:
                ours.append(name)
        self._set(origin, key, ours)

    def _resolved(self, origin: str, value: Any) -> Any:
        """As far as it can be resolved."""
        with contextlib.suppress(OmegaConfBaseException):
            value = OmegaConf.select(self._as_written(), origin, default=value)  # A name with a dot is not found.
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True)
        return value

    def _list(self, origin: str, answer: NoEffect | NotBuilt, key: str, value: Any) -> None:
        is_default = key in KEYS and value == KEYS[key].default
        is_accepted = isinstance(answer, NotBuilt) and among(value, answer.off)
        if is_default or is_accepted:
            return
        shows_value = isinstance(answer, NotBuilt) or answer.only
        self._listed[type(answer), answer.why].append(f"{origin}={value}" if shows_value else origin)

    def _keep(self, origin: str, key: str, value: Any) -> None:
        if is_known(key):
            self._set(origin, key, value)
        elif key.startswith("data.") and self._given.get("data.custom_cls.path"):
            self._result.notices.append(f"{origin} is passed to data.custom_cls.")
            self._set(origin, f"data.custom_cls.options.{key.removeprefix('data.')}", value)
        elif not _is_empty_section(key, value):
            self._result.problems.append(describe_unknown(key, origin))

    def _move(self, origin: str, answer: Acts, key: str, value: Any) -> None:
        target = renamed(key, answer.target(key))
        if answer.also:
            self._implied |= answer.also(value)
        if answer.convert:
            self._to_convert.append((origin, answer, target, value))
            return
        spelled = answer.respelled(value)
        if answer.clash != "agrees":
            (self._implied if answer.clash == "yields" else self._winning)[target] = spelled
            self._note(f"{origin}={value}", f"{target}={spelled}", answer)
            return
        self._place(origin, target, spelled)
        if self._origins.get(target) != origin:  # It has moved on, or was refused.
            return
        if answer.values:
            self._note(f"{origin}={value}", f"{target}={spelled}", answer)
        else:
            self._note(origin, target, answer)
            self._result.spellings[target] = origin

    def _convert(self, origin: str, answer: Acts, key: str, value: Any) -> None:
        assert answer.convert
        so_far = over_defaults(self._implied | self._result.leaves)
        try:
            converted = answer.convert(value, functools.partial(OmegaConf.select, so_far))
        except (TypeError, ArithmeticError, ValueError):
            self._result.problems.append(f"{origin}={value!r} cannot be read as {key}. Set that key instead.")
            return
        self._set(origin, key, converted)
        self._note(f"{origin}={value}", f"{key}={converted}", answer)

    def _note(self, written: str, meant: str, answer: Acts) -> None:
        notice = f"{written} is read as {meant}."
        if answer.note:
            notice += f" {answer.note}."
        self._result.notices.append(notice)

    def _set(self, origin: str, key: str, value: Any) -> None:
        leaves = self._result.leaves
        if leaves.get(key) is not None and value is not None and leaves[key] != value:
            self._result.problems.append(
                f"{self._origins[key]} and {origin} are spellings of one key, and they disagree: "
                f"{leaves[key]!r:.60} and {value!r:.60}. Set only {key}."
            )
        elif value is not None or key not in leaves:
            leaves[key] = value
            self._origins[key] = origin
