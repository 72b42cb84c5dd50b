"""Puts a row's images into its messages, from content parts and from the column of images."""

import logging
from collections.abc import Sequence
from typing import Any

from rollout.content import image_part, images_in, is_image, joined, parts_of, text_of
from rollout.messages import Message
from rollout.prompts import Row
from trainer.data.cells import decoded, is_blank
from trainer.data.limits import BadRow
from workers.media.picture import BadImage, Picture
from workers.media.reading import PictureReader, has_image

logger = logging.getLogger("lockstep")

MARK = "<image>"
DUMPED_IMAGES = "images"  # The folder beside a dump that holds those which it names.
_USUAL_COLUMNS = ("image", "images")


def with_pictures(messages: list[Message], columns: dict[str, Any], key: str, reader: PictureReader) -> list[Message]:
    """The column's images go where the text has a mark, or a part has no image of its own.

    In `columns`, they are replaced by their pictures.
    """
    cell = _cell(columns.get(key))
    given = cell if isinstance(cell, list) else [cell]
    if not given and all(isinstance(message["content"], str) for message in messages):
        _refuse_marks_in_vain(messages, columns, key)
        return messages
    by_message = [_with_marks_as_parts(message["content"]) for message in messages]
    parts = [part for own in by_message for part in own if is_image(part)]
    places = sum(not has_image(part) for part in parts)
    if places != len(given):
        raise BadRow(
            f"the prompt has {places} {MARK} placeholder(s), but the column {key!r} has {len(given)} image(s). "
            f"Write {MARK} where each belongs, as in data.prompt_template='{MARK}{{question}}'."
        )
    from_column = [_read(each, f"image {number} of {key!r}", reader) for number, each in enumerate(given, 1)]
    if from_column:
        columns[key] = from_column if isinstance(cell, list) else from_column[0]
    waiting = iter(from_column)
    for number, part in enumerate(parts, 1):
        picture = _read(part, f"image {number} of the prompt", reader) if has_image(part) else next(waiting)
        part.clear()
        part.update(image_part(picture))
    return [{**message, "content": joined([own])} for message, own in zip(messages, by_message, strict=True)]


def warn_of_unread_images(rows: Sequence[Row], key: str) -> None:
    """The model would answer without seeing them."""
    for row in rows[:1]:
        for name, value in row.columns.items():
            if (
                name.casefold() in _USUAL_COLUMNS
                and name != key
                and not is_blank(value)
                and not images_in(row.messages)
            ):
                logger.warning(
                    f"{row.origin} has the column {name!r}, which the model is not shown. If it should be, set "
                    f"data.image_key={name}, and write {MARK} in the prompt."
                )


def _cell(value: Any) -> Any:
    """A list, or one image. A table holds a list as text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = decoded(value, "the column of images starts like a list, but is not valid JSON. Mend it.")
    if isinstance(value, list | tuple):
        return list(value)
    is_filler = isinstance(value, dict) and all(each is None for each in value.values())
    return [] if is_blank(value) or is_filler else value


def _with_marks_as_parts(content: Any) -> list[dict[str, Any]]:
    """Each part is a new object."""
    parts = []
    for part in parts_of(content):
        if is_image(part):
            parts.append(dict(part))
            continue
        first, *others = part["text"].split(MARK)
        parts.append({"type": "text", "text": first})
        for text in others:
            parts += [{"type": "image"}, {"type": "text", "text": text}]
    return parts


def _refuse_marks_in_vain(messages: Sequence[Message], columns: dict[str, Any], key: str) -> None:
    """Without a column of images, a mark may be the SVG tag in a question for a text model."""
    names = [name for name in columns if name == key or name.casefold() in _USUAL_COLUMNS]
    marks = sum(text_of(message).count(MARK) for message in messages) if names else 0
    if marks:
        fix = "Add its images." if key in names else f"Set data.image_key={names[0]}."
        raise BadRow(f"the prompt has {marks} {MARK} placeholder(s), but the column {key!r} has 0 images. {fix}")


def _read(given: Any, what: str, reader: PictureReader) -> Picture:
    try:
        return reader.read(given)
    except BadImage as error:
        raise BadRow(f"{what} {error}") from None
