"""The one answer to images, videos and audio."""

from collections.abc import Sized
from typing import Any

from configs.errors import LockstepError


def refuse_media(where: str, **media: Any) -> None:
    for name, value in media.items():
        if value is not None and (not isinstance(value, Sized) or len(value)):
            raise LockstepError(f"{where} has {name}, but Lockstep trains on text only. Leave it out.")
