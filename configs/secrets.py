"""Which values are credentials, so that nothing that is stored, logged or uploaded holds them."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from configs.schema import Config

MASK = "***"
_FREE_FORM = (
    "reward_kwargs",
    "ray_init",
    "engine_kwargs",
    "custom",
    "options",
    "apply_chat_template_kwargs",
    "extra_body",
)
_SECRET_NAME = re.compile(r"(?i)secret|passw(or)?d|credential|authorization|(key|(?<![eb]os_)(?<!pad_)token|auth)s?$")
# A URL's password, or its query.
_IN_URL = re.compile(r"(?<=://)[^/@\s]+(?=@)|(?<=[?&])[\w.-]+=[^&\s'\"]+")
_SHORTEST = 8  # Shorter values would be found in any text.


def is_secret_name(name: object) -> bool:
    return _SECRET_NAME.search(str(name)) is not None


def shareable_settings(config: Config) -> dict[str, Any]:
    """As plain JSON values."""
    settings: dict[str, Any] = json.loads(
        json.dumps(_without_secrets(dataclasses.asdict(config), [], False), default=repr)
    )
    return settings


def secret_values(config: Config | None) -> list[str]:
    """Those in the environment and in the config, the longest first."""
    found = [value for name, value in os.environ.items() if is_secret_name(name) and not value.startswith("/")]
    if config:
        _without_secrets(dataclasses.asdict(config), found, False)
    return sorted({value for value in found if len(value) >= _SHORTEST}, key=len, reverse=True)


def masked(text: str, secrets: Sequence[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return text


def _without_secrets(value: Any, found: list[str], is_free_form: bool, is_secret: bool = False) -> Any:
    if isinstance(value, Mapping):
        if isinstance(variable := value.get("api_key_env"), str):
            found.append(os.environ.get(variable, ""))
        return {
            name: _without_secrets(
                item, found, is_free_form or name in _FREE_FORM, is_secret or (is_free_form and is_secret_name(name))
            )
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_without_secrets(item, found, is_free_form, is_secret) for item in value]
    if isinstance(value, str) and is_secret:
        found += [value, value.rpartition(" ")[2]]  # Also without a scheme, such as Bearer.
        return MASK
    if isinstance(value, str) and re.match(r"\w+://", value):
        found += _IN_URL.findall(value)
        return _IN_URL.sub(MASK, value)
    return value
