"""Images as verl's code passes them, and the one answer to video and audio."""

from collections.abc import Sequence, Sized
from typing import Any

from configs.errors import LockstepError
from rollout.content import Part, with_images_changed
from rollout.messages import Message
from workers.media.reading import has_image


def refuse_media(where: str, **media: Any) -> None:
    for name, value in media.items():
        if value is not None and (not isinstance(value, Sized) or len(value)):
            raise LockstepError(f"{where} has {name}, but Lockstep trains on text and images only. Leave it out.")


def listed(images: Any) -> list[Any]:
    """verl takes None, one image or a list."""
    if images is None:
        return []
    return list(images) if isinstance(images, list | tuple) else [images]


def with_images_given(messages: Sequence[Message], images: Any) -> list[Message]:
    """In verl, a part may only mark the place of an image. `images` then has those of all the parts."""
    given = iter(listed(images))

    def image_of(part: Part) -> Any:
        image = next(given, part if has_image(part) else None)
        if image is None:
            raise LockstepError(
                "The messages have more parts of type image than there are images. Pass all in `images`."
            )
        return image

    changed = with_images_changed(messages, image_of)
    if next(given, None) is not None:
        raise LockstepError('There are more images than parts of type image. Add {"type": "image"} for each.')
    return changed
