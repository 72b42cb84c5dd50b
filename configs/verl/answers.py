"""The three answers that a key can get, and how a row of the table finds its keys."""

import functools
import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

Lookup = Callable[[str], Any]
# A key that starts with one of these is under actor_rollout_ref.
_SHORT = ("actor.", "ref.", "rollout.", "model.")


@functools.cache
def spelled_out(patterns: str) -> tuple[str, ...]:
    """Spaces separate patterns. Braces expand as in a shell, and short section names are completed, except
    after a slash.
    """
    keys = []
    for pattern in patterns.split():
        pieces = [piece.split(",") for piece in re.split(r"[{}]", pattern)]
        keys += ["".join(choice) for choice in itertools.product(*pieces)]
    return tuple(f"actor_rollout_ref.{key}" if key.startswith(_SHORT) else key.lstrip("/") for key in keys)


def among(value: Any, values: tuple[Any, ...]) -> bool:
    """False is not 0 here, and text is compared in any case."""
    return any(str(value).lower() == str(each).lower() or (type(value) is float and value == each) for each in values)


@dataclass(frozen=True)
class Answer:
    """In `keys`, a final `*` stands for the rest of a key."""

    keys: str
    _: KW_ONLY
    only: tuple[Any, ...] | None = None  # The values that it is for. None: all.
    like: str = "(?s).*"  # A pattern that they match.
    unless: str = ""  # Those of `keys` that it is not for.
    without: str = ""  # It is only for runs that leave this key off.

    def is_below(self, section: str) -> bool:
        return any(key.startswith(f"{section}.") for key in spelled_out(self.keys))

    def covers(self, key: str, value: Any) -> bool:
        key = re.sub(r"^(reward\.components|distillation\.teacher_models)\.[^.]+", r"\1.NAME", key)
        if not _is_among(key, self.keys) or _is_among(key, self.unless):
            return False
        if self.only is not None and not among(value, self.only):
            return False
        return re.fullmatch(self.like, str(value)) is not None


def _is_among(key: str, patterns: str) -> bool:
    exact, sections = _lookup(patterns)
    return key in exact or f"{key}.".startswith(sections)


@functools.cache
def _lookup(patterns: str) -> tuple[frozenset[str], tuple[str, ...]]:
    keys = spelled_out(patterns)
    return frozenset(keys), tuple(key.removesuffix("*") for key in keys if key.endswith(".*"))


@dataclass(frozen=True)
class Acts(Answer):
    """Another spelling. `to` expands to one key for each of `keys`, or to one for all."""

    to: str
    _: KW_ONLY
    values: Mapping[Any, Any] | None = None  # Those that are spelled otherwise here.
    convert: Callable[[Any, Lookup], Any] | None = None  # It runs last, and may look up other keys.
    also: Callable[[Any], Mapping[str, Any]] | None = None  # Defaults that come with this spelling.
    # If the user sets `to` as well: whether the two must agree, or this one yields or wins.
    clash: Literal["agrees", "yields", "wins"] = "agrees"
    note: str = ""

    def target(self, key: str) -> str:
        sources = spelled_out(self.keys)
        targets = spelled_out(self.to)
        if len(targets) == 1:
            targets *= len(sources)
        for source, target in zip(sources, targets, strict=True):
            if key == source:
                return target
            section = source.removesuffix(".*")
            if source.endswith(".*") and f"{key}.".startswith(f"{section}."):
                return target.removesuffix(".*") + key.removeprefix(section)
        raise KeyError(key)

    def respelled(self, value: Any) -> Any:
        for theirs, ours in (self.values or {}).items():
            if among(value, (theirs,)):
                return ours
        return value


@dataclass(frozen=True)
class NoEffect(Answer):
    why: str


@dataclass(frozen=True)
class NotBuilt(Answer):
    why: str
    off: tuple[Any, ...] = ()  # The values that are accepted, besides null.
