"""Gives each key that a user has set its answer from the table."""

import contextlib
import functools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from configs.keys import KEYS, describe_unknown, is_known
from configs.leaves import Leaves, over_defaults, renamed
from configs.verl.answers import Acts, Answer, NoEffect, NotBuilt, among
from configs.verl.table import TABLE


@dataclass
class Translation:
    leaves: Leaves = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def answer_for(key: str, value: Any) -> Answer | None:
    return next((answer for answer in TABLE if answer.covers(key, value)), None)


def translate(given: Leaves) -> Translation:
    return _Translator(given).run()


class _Translator:
    def __init__(self, given: Leaves) -> None:
        self._given, self._result = given, Translation()
        self._as_written = functools.cache(lambda: over_defaults(given))
        self._origins: dict[str, str] = {}  # For each key that is set, how the user spelled it.
        self._implied: Leaves = {}
        self._to_convert: list[tuple[str, Acts, str, Any]] = []
        self._listed: dict[tuple[type, str], list[str]] = defaultdict(list)

    def run(self) -> Translation:
        result = self._result
        for key, value in self._given.items():
            if value != "???" and not (key.endswith("_target_") and str(value).startswith("verl.")):
                self._place(key, key, value)
        for origin, answer, key, value in self._to_convert:
            self._convert(origin, answer, key, value)
        result.leaves = self._implied | result.leaves
        for (kind, why), keys in self._listed.items():
            if kind is NotBuilt:
                result.problems.append(
                    f"Refused, as it would change results and is not built: {', '.join(keys)}: {why}."
                )
            else:
                result.notices.append(f"No effect: {', '.join(keys)}: {why}.")
        return result

    def _place(self, origin: str, key: str, value: Any) -> None:
        if key == "trainer.logger" and isinstance(value, list):
            for name in (name for name in value if answer_for(key, name)):
                self._place(origin, key, name)
            return self._set(origin, key, [name for name in value if not answer_for(key, name)])
        if "${" in str(value) and self._needs_resolving(key, str(value)):
            with contextlib.suppress(OmegaConfBaseException):
                value = OmegaConf.select(self._as_written(), origin)
                value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        answer = answer_for(key, value)
        is_unset = value in (None, {})
        if isinstance(answer, Acts) and not is_unset:
            self._move(origin, answer, key, value)
        elif isinstance(answer, NoEffect | NotBuilt) and not is_unset:
            is_default = key in KEYS and value == KEYS[key].default
            if not is_default and not (isinstance(answer, NotBuilt) and among(value, answer.off)):
                shows_value = isinstance(answer, NotBuilt) or answer.only
                self._listed[type(answer), answer.why].append(f"{origin}={value}" if shows_value else origin)
        elif answer is None:
            self._keep(origin, key, value)

    def _needs_resolving(self, key: str, reference: str) -> bool:
        """A reference to a key that will not be there any more, or in a value that the table has to see."""
        targets = [part.removeprefix("oc.select:").split(",")[0].split("}")[0] for part in reference.split("${")[1:]]
        return answer_for(key, reference) is not None or any(":" not in each and not is_known(each) for each in targets)

    def _keep(self, origin: str, key: str, value: Any) -> None:
        if is_known(key):
            self._set(origin, key, value)
        elif key.startswith("data.") and self._given.get("data.custom_cls.path"):
            self._result.notices.append(f"{origin} is passed to data.custom_cls.")
            self._set(origin, f"data.custom_cls.options.{key.removeprefix('data.')}", value)
        elif not (value in (None, {}) and any(answer.is_below(key) for answer in TABLE)):  # Else an empty section.
            self._result.problems.append(describe_unknown(key, origin))

    def _move(self, origin: str, answer: Acts, key: str, value: Any) -> None:
        target = renamed(key, answer.target(key))
        self._implied |= answer.also(value) if answer.also else {}
        if answer.convert:
            self._to_convert.append((origin, answer, target, value))
            return
        spelled = next((new for old, new in (answer.values or {}).items() if among(value, (old,))), value)
        self._place(origin, target, spelled)
        if self._origins.get(target) == origin:
            self._note(
                f"{origin}={value}" if answer.values else origin,
                f"{target}={spelled}" if answer.values else target,
                answer,
            )

    def _convert(self, origin: str, answer: Acts, key: str, value: Any) -> None:
        assert answer.convert
        try:
            converted = answer.convert(value, functools.partial(OmegaConf.select, over_defaults(self._result.leaves)))
        except (TypeError, ArithmeticError, ValueError):
            self._result.problems.append(f"{origin}={value!r} cannot be read as {key}. Set that key instead.")
            return
        self._set(origin, key, converted)
        self._note(f"{origin}={value}", f"{key}={converted}", answer)

    def _note(self, written: str, meant: str, answer: Acts) -> None:
        self._result.notices.append(f"{written} is read as {meant}." + (f" {answer.note}." if answer.note else ""))

    def _set(self, origin: str, key: str, value: Any) -> None:
        leaves = self._result.leaves
        if leaves.get(key) is not None and value is not None and leaves[key] != value:
            self._result.problems.append(
                f"{self._origins[key]} and {origin} are spellings of one key, and they disagree: "
                f"{leaves[key]!r:.60} and {value!r:.60}. Set only {key}."
            )
        elif value is not None or key not in leaves:
            leaves[key], self._origins[key] = value, origin
