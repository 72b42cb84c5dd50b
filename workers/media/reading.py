"""Reads a picture from any of the forms that data sets, tools and clients give."""

import base64
import functools
import os
import re
import tempfile
import urllib.parse
import urllib.request
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any

from PIL import Image

from configs.errors import LockstepError, summarize
from workers.media.picture import BadImage, Picture, Source

MAX_FILE_BYTES = 256 * 2**20
_FETCH_SECONDS = 60
_BASE64_BEGINNINGS = ("iVBORw0KGgo", "/9j/", "UklGR")  # Of PNG, JPEG and WebP.
# Where an object holds its image: the Hub's form, verl's, and OpenAI's content parts.
_FIELDS = ("bytes", "image", "image_url", "url", "path")
_SIZE_FIELDS = ("min_pixels", "max_pixels", "resized_height", "resized_width")


class Spool:
    """A temporary file without a name. It takes the pictures that lie inside data files, and so out of memory."""

    def __init__(self) -> None:
        self._places: dict[str, tuple[int, int]] = {}  # Length and offset, by the picture's name.
        self._size = 0

    @functools.cached_property
    def _descriptor(self) -> int:
        descriptor, path = tempfile.mkstemp(prefix="lockstep-images-")
        Path(path).unlink()
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def moved_in(self, picture: Picture) -> Picture:
        if picture.name not in self._places:
            content = picture.content()
            try:
                with open(self._descriptor, "ab", closefd=False) as file:
                    file.write(content)
            except OSError as error:
                raise LockstepError(
                    f"Cannot keep the data's images in {tempfile.gettempdir()}. Set TMPDIR to a folder with room for "
                    f"them. {summarize(error)}"
                ) from None
            self._places[picture.name] = (len(content), self._size)
            self._size += len(content)
        return Picture(picture.name, functools.partial(self._read, picture.name))

    def _read(self, name: str) -> bytes:
        return os.pread(self._descriptor, *self._places[name])


@dataclass(frozen=True)
class PictureReader:
    max_pixels: int
    folder: Path = Path()  # What a relative path starts from.
    may_fetch: bool = False
    spool: Spool | None = None

    def read(self, given: Any) -> Picture:
        """Raises `BadImage`."""
        if isinstance(given, Picture):
            return given
        if isinstance(given, Mapping):
            return self.read(_image_in(given))
        if isinstance(given, Image.Image):
            return self._kept(Picture.of_pixels(given, self.max_pixels))
        if isinstance(given, bytes | bytearray):
            return self._kept(Picture.of(bytes(given), self.max_pixels))
        if isinstance(given, os.PathLike):
            return self._of_file(Path(given))
        if not isinstance(given, str) or not given.strip():
            raise BadImage(f"must be bytes, a path or a data URL, but is {given!r:.80}.")
        text = given.strip()
        if is_data_url(text):
            return self.read(_decoded(text))
        if re.match(r"https?://", text, re.IGNORECASE):
            return self.read(self._fetched(text))
        if text.startswith(_BASE64_BEGINNINGS) and "." not in text:
            raise BadImage("looks like base64 on its own. Make it a data URL, as data:image/png;base64,...")
        if text.startswith("file://"):
            text = urllib.parse.unquote(text.removeprefix("file://"))
        return self._of_file(Path(text))

    def _kept(self, picture: Picture) -> Picture:
        return self.spool.moved_in(picture) if self.spool else picture

    def _of_file(self, path: Path) -> Picture:
        try:
            path = (self.folder / path.expanduser()).absolute()
            if not path.is_file():
                raise BadImage(f"is missing: there is no file {path!s:.300}.")
            if path.stat().st_size > MAX_FILE_BYTES:
                raise BadImage(f"{path} takes more than {MAX_FILE_BYTES // 2**20} MiB. Scale it down.")
            content = path.read_bytes()
        except (OSError, RuntimeError) as error:
            raise BadImage(f"cannot be read from {path!s:.300}. {summarize(error):.200}") from None
        try:  # A tool may write its next picture to the same file, so only a data set's are left where they are.
            return Picture.of(content, self.max_pixels, picture_file(path) if self.spool else None)
        except BadImage as error:
            raise BadImage(f"{path} {error}") from None

    def _fetched(self, url: str) -> bytes:
        if not self.may_fetch:
            raise BadImage(
                f"is at {url:.200}, and no URL is fetched. Give its bytes or its path. "
                "For the rows of a data set, data.fetch_image_urls=true allows URLs."
            )
        try:
            with urllib.request.urlopen(url, timeout=_FETCH_SECONDS) as response:
                content: bytes = response.read(MAX_FILE_BYTES + 1)
        except (OSError, ValueError, HTTPException) as error:
            raise BadImage(f"cannot be fetched from {url:.200}. {summarize(error)}") from None
        if len(content) > MAX_FILE_BYTES:
            raise BadImage(f"at {url:.200} takes more than {MAX_FILE_BYTES // 2**20} MiB. Scale it down.")
        return content


@dataclass(frozen=True)
class _File:
    path: Path

    def __call__(self) -> bytes:
        try:
            return self.path.read_bytes()
        except OSError as error:
            raise LockstepError(f"The image {self.path} can no longer be read: {error.strerror}.") from None

    def __str__(self) -> str:
        return str(self.path)


def picture_file(path: Path) -> Source:
    return _File(path)


def is_data_url(value: Any) -> bool:
    return isinstance(value, str) and value[:5].lower() == "data:"


def has_image(part: Mapping[str, Any]) -> bool:
    """A content part may only mark the place of one that is given apart."""
    return any(part.get(name) is not None for name in _FIELDS)


def _image_in(given: Mapping[str, Any]) -> Any:
    for name in _SIZE_FIELDS:
        if given.get(name) is not None:
            raise BadImage(f"has its own {name}. Remove it, and size all images with data.mm_processor_kwargs.")
    for name in _FIELDS:
        if given.get(name) is not None:
            return given[name]
    raise BadImage(f"needs one of the fields {', '.join(_FIELDS)}, but has {list(given)!r:.80}.")


def _decoded(url: str) -> bytes:
    header, _, data = url.partition(",")
    try:
        if header.lower().endswith(";base64"):
            return base64.b64decode("".join(urllib.parse.unquote(data).split()), validate=True)
    except ValueError:
        pass
    raise BadImage("is a data URL without valid base64. Write it as data:image/png;base64,...")
