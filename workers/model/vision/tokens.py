"""Between a model's pictures and its token ids. The ids are those that the model's own processor gives."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from configs.errors import summarize
from workers.media.picture import BadImage, Picture
from workers.media.reading import PictureReader
from workers.media.refs import Media, MediaRef, PictureLayout, PlaceholderError
from workers.model.vision.kinds import Vision
from workers.model.vision.processor import pixels_of


class _Expansion(NamedTuple):
    """What takes the place of a picture's marker."""

    text: str
    layout: PictureLayout
    before: int  # Its tokens before the first placeholder, and after the last, without white space at its ends.
    after: int


@dataclass(frozen=True)
class PictureTokens:
    vision: Vision
    processor: str  # As `read_processor` gives it.
    options: Mapping[str, Any]  # The settings of it that the user has changed.
    tokenizer: Any
    max_pixels: int
    limit: int | None  # On the pictures of one sequence.
    limit_key: str
    _by_size: dict[tuple[int, int], _Expansion] = field(default_factory=dict)

    def read(self, given: Any) -> Picture:
        """One that the model can take. Raises `BadImage`."""
        picture = PictureReader(self.max_pixels).read(given)
        self._expansion(picture)
        return picture

    def tokens_of(self, picture: Picture) -> int:
        return self._expansion(picture).layout.tokens

    def check_count(self, count: int) -> None:
        if self.limit is not None and count > self.limit:
            raise PlaceholderError(f"there are {count} images, and {self.limit_key} is {self.limit}")

    def expanded(self, text: str, pictures: Sequence[Picture]) -> str:
        """A chat template's text, with each picture's placeholders."""
        marker = self.tokenizer.convert_ids_to_tokens(self.vision.marker)
        first, *others = text.split(marker)
        if len(others) != len(pictures):
            raise PlaceholderError(
                f"it has {len(pictures)} image(s), but the chat template's text has {marker} {len(others)} time(s). "
                "The template must write that once for each image, and no message may spell it"
            )
        return first + "".join(self._expansion(each).text + rest for each, rest in zip(pictures, others, strict=True))

    def locate(self, ids: Sequence[int], pictures: Sequence[Picture], read: int | None = None) -> Media:
        """Each picture takes the next placeholders. Beyond the first `read` tokens, the ids may have been cut off."""
        places = np.flatnonzero(np.asarray(ids) == self.vision.placeholder)
        media = []
        taken = 0
        for picture in pictures:
            layout = self._expansion(picture).layout
            if taken + layout.tokens > len(places):
                break
            media.append(MediaRef(picture, layout, int(places[taken]), int(places[taken + layout.tokens - 1]) + 1))
            taken += layout.tokens
        has_strays = taken < len(places) and (read is None or places[taken] < read)
        lacks_some = read is None and len(media) < len(pictures)
        is_torn = any(any(ref.layout.grid) and ref.stop - ref.start != ref.layout.tokens for ref in media)
        if has_strays or lacks_some or is_torn:
            wanted = list(map(self.tokens_of, pictures))
            raise PlaceholderError(
                f"the ids have {len(places)} placeholder(s) for images, but the {len(pictures)} image(s) that came "
                f"with them take {wanted}. Give every image of the ids, in order"
            )
        self.check_count(len(media))
        return tuple(media)

    def cut(self, ids: Sequence[int], media: Media, limit: int, head_share: float) -> list[int]:
        """To the limit, by leaving out text alone. `head_share` of the text that stays is from its start."""
        is_kept = np.zeros(len(ids), np.bool_)
        for ref in media:
            expansion = self._expansion(ref.picture)
            # With the token on each side, which marks its start and its end for some models.
            is_kept[max(ref.start - expansion.before - 1, 0) : ref.stop + expansion.after + 1] = True
        room = limit - int(is_kept.sum())
        if room < 1:
            raise PlaceholderError(f"its images alone take {is_kept.sum()} tokens, and an image is never cut")
        text = np.flatnonzero(~is_kept)
        head = int(room * head_share)
        is_kept[text[:head]] = True
        is_kept[text[len(text) - (room - head) :]] = True
        kept: list[int] = np.asarray(ids)[is_kept].tolist()
        return kept

    def with_runs_counted(self, text: str) -> str:
        """For people to read."""
        token = self.tokenizer.convert_ids_to_tokens(self.vision.placeholder)
        return re.sub(f"(?:{re.escape(token)})+", lambda run: f"{token}[{len(run[0]) // len(token)} times]", text)

    def with_lone_placeholders(self, ids: Sequence[int]) -> list[int]:
        """One for each run of them, as SGLang takes a prompt."""
        array = np.asarray(ids)
        is_placeholder = array == self.vision.placeholder
        repeats = np.concatenate([[False], is_placeholder[1:] & is_placeholder[:-1]])
        shortened: list[int] = array[~repeats].tolist()
        return shortened

    def with_markers(self, ids: Sequence[int], media: Media) -> list[int]:
        """As they were before their pictures were expanded, which is how vLLM takes a prompt."""
        shortened: list[int] = []
        start = 0
        added_before = ""
        for ref in media:
            text, _, before, after = self._expansion(ref.picture)
            added_after = text.removesuffix(text.lstrip())
            shortened += self._without_spaces(list(ids[start : ref.start - before]), added_before, added_after)
            shortened.append(self.vision.marker)
            start = ref.stop + after
            added_before = text.removeprefix(text.rstrip())
        return shortened + self._without_spaces(list(ids[start:]), added_before, "")

    def _without_spaces(self, ids: list[int], leading: str, trailing: str) -> list[int]:
        """An expansion's white space may share a token with that of the text beside it."""
        decode = self.tokenizer.decode
        if leading:
            count = next((count for count in range(len(ids)) if len(decode(ids[:count])) >= len(leading)), len(ids))
            ids[:count] = self._encode(decode(ids[:count]).removeprefix(leading))
        if trailing:
            starts = reversed(range(len(ids)))
            start = next((start for start in starts if len(decode(ids[start:])) >= len(trailing)), 0)
            ids[start:] = self._encode(decode(ids[start:]).removesuffix(trailing))
        return ids

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _expansion(self, picture: Picture) -> _Expansion:
        size = picture.size
        if size not in self._by_size:
            self._by_size[size] = self._expansion_of(size)
        return self._by_size[size]

    def _expansion_of(self, size: tuple[int, int]) -> _Expansion:
        """It depends on the size alone, so a blank picture shows it."""
        try:
            blank = Image.new("RGB", size)
            pixels = pixels_of(blank, self.processor, self.vision, do_rescale=False, do_normalize=False)
        except Exception as error:
            problem = f"has {size[0]} x {size[1]} pixels, which the model's image processor refuses."
            raise BadImage(f"{problem} {summarize(error)}") from None
        text = sys.intern(self.vision.expansion(pixels, self.tokenizer))  # Many sizes share one.
        ids = self._encode(text.strip())
        placeholder = self.vision.placeholder
        layout = PictureLayout(self.processor, ids.count(placeholder), self.vision.grid(pixels))
        return _Expansion(text, layout, ids.index(placeholder), ids[::-1].index(placeholder))
