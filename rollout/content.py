"""A message's content: text, or where it has images, a list of parts.

A part is {"type": "text", "text": ...} or {"type": "image", "image": ...}. Inside Lockstep the image is a `Picture`,
in a dump its name, and in users' functions a PIL image.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from workers.media.picture import Picture

Part = dict[str, Any]
Content = str | list[Part]

IMAGE_TYPES = ("image", "image_url", "input_image")


def image_part(image: Any) -> Part:
    return {"type": "image", "image": image}


def is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES


def parts_of(content: Content) -> list[Part]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def joined(pieces: Iterable[Content]) -> Content:
    """End to end, and as plain text if there is no image."""
    parts: list[Part] = []
    for piece in pieces:
        for part in parts_of(piece):
            if is_image(part):
                parts.append(part)
            elif parts and not is_image(parts[-1]):
                parts[-1] = {"type": "text", "text": parts[-1]["text"] + part["text"]}
            elif part["text"]:
                parts.append({"type": "text", "text": part["text"]})
    return parts if any(map(is_image, parts)) else "".join(part["text"] for part in parts)


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(str(part.get("text") or "") for part in content)


def without_images(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{**each, "content": text_of(each)} if _has_image(each.get("content")) else each for each in messages]


def described(content: Any) -> Any:
    """A list of parts as text, in which each image stands by its name."""
    if not _has_image(content):
        return content
    return "".join(f"[image {part.get('image')}]" if is_image(part) else str(part.get("text")) for part in content)


def images_in(messages: Iterable[Mapping[str, Any]]) -> list[Any]:
    images = []
    for message in messages:
        content = message.get("content")
        if isinstance(content, list):
            images += [part.get("image") for part in content if is_image(part)]
    return images


def with_images_changed(messages: Sequence[dict[str, Any]], change: Callable[[Part], Any]) -> list[dict[str, Any]]:
    """`change` gives the image for each image part, in order. A message without any stays the same object."""
    changed = []
    for message in messages:
        if _has_image(message.get("content")):
            content = [image_part(change(part)) if is_image(part) else part for part in message["content"]]
            message = {**message, "content": content}
        changed.append(message)
    return changed


def as_sent(part: Part) -> Part:
    """In the form of OpenAI's API."""
    return {"type": "image_url", "image_url": {"url": part["image"].data_url()}} if is_image(part) else part


def with_data_urls(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {**each, "content": list(map(as_sent, each["content"]))} if _has_image(each.get("content")) else each
        for each in messages
    ]


def with_pictures_as(value: Any, change: Callable[[Picture], Any]) -> Any:
    """Messages or columns, with each picture in them changed, however deep."""
    if isinstance(value, Picture):
        return change(value)
    if isinstance(value, dict):
        return {name: with_pictures_as(each, change) for name, each in value.items()}
    if isinstance(value, list):
        return [with_pictures_as(each, change) for each in value]
    return value


def _has_image(content: Any) -> bool:
    return isinstance(content, list) and any(map(is_image, content))
