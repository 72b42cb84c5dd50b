"""Finds credentials, by their names and by their places in URLs and connection strings."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple
from urllib.parse import unquote

MASK = "***"
_FREE_FORM = (
    "reward_kwargs",
    "estimator_kwargs",
    "loss_kwargs",
    "ray_init",
    "engine_kwargs",
    "custom",
    "options",
    "apply_chat_template_kwargs",
    "extra_body",
    "override_config",
)
_SERVICE = r"github|gitlab|git|gh|azure|devops|databricks|jira|slack|wandb|openai|hf"
# It says which one of several a credential is, as in `token_prod`.
_QUALIFIER = rf"[_-](?:prod|production|live|dev|staging|stage|test|backup|admin|{_SERVICE})"
_LAST_QUALIFIER = re.compile(rf"(?i){_QUALIFIER}(?:[_-]?\d+)?$")
_ACCESS = (
    r"passw(?:or)?d|passphrase|pwd|credential|authorization|cookie|(?:api|app|client)[_-]?secret"
    r"|(?:api|access|account|auth|bearer|bot|hf|hub|private|refresh|secret|session)[_-]?(?:keys?|token)(?![a-z]|_env)"
    rf"|(?:(?<![a-z])pw|(?-i:Pw)|(?:{_SERVICE})[_-]?pat)(?:{_QUALIFIER})?(?:[_-]?\d+)?\b"
)
_ACCESS_NAME = re.compile(rf"(?i){_ACCESS}")
_SECRET_NAME = re.compile(rf"(?i){_ACCESS}|secret|(key|(?<![eb]os_)(?<!pad_)token|auth|(?<![a-z])pass)s?([_-]?\d+)?$")
_USER_INFO = re.compile(
    r"""
    # A password may hold a slash, unless what comes before that is a port.
    (?<=://) [^/:@\[\s'"]{0,256}+ : (?!(?:\d{1,5}|\$?\{\w+\})[/?\#])
      [^@\s'"]{1,4096}+ (?:@[^/\s'"]{0,4096})? (?=@)
    # It may hold an @, so the last one before the path ends it.
    | (?<=://) [^/\s'"]{1,4096} (?=@)
    # Without a scheme: user:password@tcp(host)/db, @/db, @host/db or @host:port.
    | (?<![^\s'"=(]) [A-Za-z_][\w.-]{0,100}+ : (?!//)
      (?: [^\s'"]{1,256} (?=@(?:tcp[46]?\(|unix\(|/))
        | [^/\s'"]{1,256} (?=@[\w.-]{1,256}+(?:/|:\d{1,5}\b)) )
    """,
    re.VERBOSE,
)
_QUERY = re.compile(r"(?<=[?&])([\w.-]{1,100})=([^&\s'\"]+)")
_FLAG = rf"--(?:[\w-]{{0,30}}?(?:{_ACCESS})|token|pass)"
_ACCESS_FLAG = re.compile(rf"(?i){_FLAG}")
_AFTER_FLAG = r"(?:=| +(?!-|(?:option|flag|is|must|and|or)\s))"
# As in a connection string, a header, JSON text or a command line.
_ASSIGNMENT = re.compile(
    rf"(?i)((?:{_ACCESS})\w{{0,20}}['\"]?(?:=|: ?| = )(?:(?:bearer|basic|token) )?|{_FLAG}{_AFTER_FLAG})"
    r"('[^'\n]+'|\"[^\"\n]+\"|\{[^}\n]+\}|[^\s;&,'\"]+)"
)
_WORD = r"(?:[A-Z]?[a-z]{1,19}|[A-Z]{1,19}|\d{1,4})"
_ORDINARY = re.compile(rf"[-+]?[\d.,]+|[(\"]?{_WORD}(?:[_.']{_WORD})*[.,:;!?)\"]*|<.*>|\[.*\]")
_SHORTEST = 8  # Shorter values would be found in any text.


class Credential(NamedTuple):
    value: str
    is_distinct: bool  # It is no word, number or marker, which a text could hold by chance.
    gives_access: bool  # By its name. A `secret` or an `answer_key` may instead be part of the task.
    mask: str = MASK


def is_secret_name(name: object) -> bool:
    return any(_SECRET_NAME.search(each) for each in (str(name), _LAST_QUALIFIER.sub("", str(name))))


def holds_credential(name: str, value: str) -> bool:
    return is_secret_name(name) or without_embedded(value) != value


def in_environment(variables: Mapping[str, str]) -> Iterator[Credential]:
    for name, value in variables.items():
        if is_secret_name(name):
            for each in _named(value, is_access_name(name)):
                yield each._replace(gives_access=each.gives_access or each.is_distinct)
        yield from _embedded(value)


def without_credentials(settings: Any, found: list[Credential], is_free_form: bool, secret_name: str = "") -> Any:
    """Adds what it masks to `found`. `secret_name` is that of an enclosing key."""
    if isinstance(settings, Mapping):
        return _mapping_without_credentials(settings, found, is_free_form, secret_name)
    if isinstance(settings, list | tuple):
        if is_free_form and not secret_name and _is_access_header(settings):
            name, value = settings
            return [name, without_credentials(value, found, is_free_form=True, secret_name=name)]
        return _items_without_credentials(settings, found, is_free_form, secret_name)
    if secret_name and (isinstance(settings, str) or _is_secret_number(settings, secret_name)):
        found += [*_named(str(settings), is_access_name(secret_name)), *_embedded(str(settings))]
        return MASK
    if isinstance(settings, str) and (is_free_form or re.match(r"[\w+.:-]+://", settings)):
        found += _embedded(settings)
        shown = without_embedded(settings)
        return _QUERY.sub(MASK, shown) if "://" in shown else shown
    return settings


def _mapping_without_credentials(
    settings: Mapping[Any, Any], found: list[Credential], is_free_form: bool, secret_name: str
) -> dict[Any, Any]:
    variable = settings.get("api_key_env")
    if isinstance(variable, str):
        found += _named(os.environ.get(variable, ""), gives_access=True)
    masked = {}
    for name, item in settings.items():
        nearest_secret = str(name) if is_free_form and is_secret_name(name) else secret_name
        masked[name] = without_credentials(item, found, is_free_form or name in _FREE_FORM, nearest_secret)
    return masked


def _items_without_credentials(
    items: Sequence[Any], found: list[Credential], is_free_form: bool, secret_name: str
) -> list[Any]:
    """In a command's arguments, a flag such as `--password` names the next item."""
    masked = []
    for previous, item in pairwise([None, *items]):
        follows_a_flag = is_free_form and isinstance(previous, str) and _ACCESS_FLAG.fullmatch(previous)
        name = "password" if follows_a_flag else secret_name
        masked.append(without_credentials(item, found, is_free_form, name))
    return masked


def _is_access_header(items: Sequence[Any]) -> bool:
    """Such as `[Authorization, Bearer ...]`."""
    if len(items) != 2 or not isinstance(items[0], str):
        return False
    return is_access_name(items[0]) and re.fullmatch(r"[\w-]+", items[0]) is not None


def without_embedded(text: str) -> str:
    """Masks what its place shows to be a credential, whether or not the run was given it."""
    text = _USER_INFO.sub(MASK, text)
    text = _QUERY.sub(lambda pair: f"{pair[1]}={MASK}" if is_secret_name(pair[1]) else pair[0], text)
    return _ASSIGNMENT.sub(lambda pair: pair[0] if _is_prose(pair) else pair[1] + MASK, text)


def _is_prose(assignment: re.Match[str]) -> bool:
    """Such as `Wrong password: try again`."""
    return assignment[1].endswith(": ") and assignment[2].rstrip(".").isalpha()


def is_access_name(name: str) -> bool:
    return _ACCESS_NAME.search(name) is not None or _LAST_QUALIFIER.sub("", name).lower() in ("key", "token", "auth")


def _is_secret_number(value: Any, name: str) -> bool:
    """`max_tokens=100` is none."""
    return type(value) in (int, float) and (is_access_name(name) or "secret" in name.lower() or abs(value) >= 10**7)


def _named(value: str, gives_access: bool) -> Iterator[Credential]:
    """The value, and each distinct part of it: the key after `Bearer`, one cookie, or one key of a list."""
    value = value.strip()
    is_path = value.startswith("/") and os.path.exists("/" + value.split("/")[1])  # noqa: PTH110  # It never raises.
    if is_path:
        return
    parts = {part for part in re.split(r"[\s;,]+|=(?=[^=])", value) if _is_distinct(part)}
    for each in {value, *parts}:
        if len(each) >= _SHORTEST:
            yield Credential(each, _is_distinct(each), gives_access)


def _is_distinct(value: str) -> bool:
    return not all(map(_ORDINARY.fullmatch, value.split()))


def _embedded(text: str) -> Iterator[Credential]:
    yield from _in_user_info(text)
    if "://" in text:
        yield from _in_query(text)
    for assignment in _ASSIGNMENT.finditer(text):
        if not _is_prose(assignment):
            yield from _named(assignment[2].strip("'\"{}"), gives_access=True)


def _in_user_info(text: str) -> Iterator[Credential]:
    for user_info in _USER_INFO.findall(text):
        user, has_password, password = user_info.partition(":")
        secret = password or user
        for spelling in {secret, unquote(secret)}:
            yield from _named(spelling, gives_access=bool(has_password))
        if password:  # In its place, even a short one is unmistakable.
            yield Credential(f"{user_info}@", is_distinct=True, gives_access=True, mask=f"{MASK}@")


def _in_query(text: str) -> Iterator[Credential]:
    for name, value in _QUERY.findall(text):
        if is_secret_name(name):
            yield from _named(unquote(value), is_access_name(name))
        elif len(value) >= _SHORTEST:
            yield Credential(f"{name}={value}", _is_distinct(value), gives_access=False)
