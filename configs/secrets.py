"""Masks credentials. Whatever a process stores, shows or sends goes through here.

A process knows those of its environment, and those of the settings that it was told to watch. The nearer a text is to
training, the surer a match must be: a word that happens to be some key's value must not change a result.
"""

import dataclasses
import functools
import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from urllib.parse import quote, quote_plus

from configs.credentials import MASK, Credential, in_environment, is_access_name, without_credentials, without_embedded

logger = logging.getLogger("lockstep")

_UNMISTAKABLE_LENGTH = 12

_watched: set[Credential] = set()


def shareable_settings(config: Any) -> dict[str, Any]:
    """The config, as plain JSON values."""
    masked = without_credentials(dataclasses.asdict(config), [], is_free_form=False)
    settings: dict[str, Any] = json.loads(json.dumps(masked, default=repr))
    return settings


def secret_values(settings: Any) -> list[Credential]:
    """Those of the config, of one of its sections, or of a user's own mapping."""
    found: list[Credential] = []
    if dataclasses.is_dataclass(settings) and not isinstance(settings, type):
        without_credentials(dataclasses.asdict(settings), found, is_free_form=False)
    else:
        without_credentials(settings, found, is_free_form=True)
    return found


def watch(credentials: Iterable[Credential]) -> None:
    _watched.update(credentials)


def forget_watched() -> None:
    """Those of an earlier run in this process. They stay known until then, for the sake of its traceback."""
    _watched.clear()


def masker() -> "Masker":
    """The environment is read each time, since users' code may load a `.env` file."""
    environment = tuple((name, os.environ.get(name, "")) for name in os.environ)  # Another thread may remove one.
    return _masker_for(frozenset(_watched), environment)


@functools.lru_cache(maxsize=1)
def _masker_for(watched: frozenset[Credential], environment: tuple[tuple[str, str], ...]) -> "Masker":
    return Masker([*watched, *in_environment(dict(environment))])


class Masker:
    def __init__(self, credentials: Iterable[Credential]) -> None:
        spelt: set[Credential] = set()
        for credential in credentials:
            spelt.update(credential._replace(value=spelling) for spelling in _spellings(credential))
        self._all = sorted(spelt, key=lambda each: (-len(each.value), each))
        self._likely = [each for each in self._all if each.is_distinct or each.gives_access]
        self._distinct = [each for each in self._all if each.is_distinct]
        self._certain = [each for each in self._distinct if each.gives_access and _is_unmistakable(each)]
        self._values = {each.value for each in self._likely}
        self._by_beginning: dict[str, list[str]] = {}
        for each in self._distinct:
            if len(each.value) > _UNMISTAKABLE_LENGTH and each.mask == MASK:
                self._by_beginning.setdefault(each.value[:_UNMISTAKABLE_LENGTH], []).append(each.value)
        self._has_warned = False

    def in_log(self, text: str) -> str:
        """For what only people read."""
        return self.in_error(_replaced(text, self._all))

    def in_error(self, text: str) -> str:
        """For an exception's text, which a model may read. It may have been cut within a credential."""
        text = _replaced(text, self._likely)
        for beginning, values in self._by_beginning.items():
            text = _without_beginnings(text, beginning, values)
        return without_embedded(text)

    def in_record(self, text: str) -> str:
        """For a stored copy of a prompt, a response or a ground truth."""
        return _replaced(text, self._distinct)

    def in_input(self, text: str) -> str:
        """For what the policy, a judge or a reward function is given."""
        masked = _replaced(text, self._certain)
        if masked != text and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"A credential in the text for a model or a reward was replaced by {MASK}. "
                "If that value is part of the task, give its setting or variable another name."
            )
        return masked

    def throughout(self, value: Any, mask: Callable[[str], str], is_named_secret: bool = False) -> Any:
        """Applies one of the above to a JSON value. Under a secret's name, a known word or number is masked too."""
        if isinstance(value, Mapping):
            return {self.in_input(key): self.throughout(item, mask, is_access_name(key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self.throughout(item, mask, is_named_secret) for item in value]
        if is_named_secret and str(value) in self._values:
            return MASK
        return mask(value) if isinstance(value, str) else value


def _is_unmistakable(credential: Credential) -> bool:
    """A data set may well hold `password123`."""
    return len(credential.value) >= _UNMISTAKABLE_LENGTH or credential.mask != MASK


def _spellings(credential: Credential) -> set[str]:
    """As it is, and as URLs, JSON and Python's `repr` write it."""
    value = credential.value
    if credential.mask != MASK:
        return {value}
    raw = value.encode(errors="replace")
    return {value, quote(raw), quote(raw, safe=""), quote_plus(raw), json.dumps(value)[1:-1], repr(value)[1:-1]}


def _replaced(text: str, credentials: Iterable[Credential]) -> str:
    for each in credentials:
        text = text.replace(each.value, each.mask)
    return text


def _without_beginnings(text: str, beginning: str, values: list[str]) -> str:
    """Masks as much as follows of any of the values that begin so."""
    first, *others = text.split(beginning)
    pieces = [first]
    for other in others:
        lengths = [len(os.path.commonprefix([beginning + other, value])) for value in values]  # noqa: RUF071
        pieces.append(other[max(lengths) - len(beginning) :])
    return MASK.join(pieces)
