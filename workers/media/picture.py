"""A picture, named by a hash of its file. It stays encoded, and on disk if it can, until its pixels are needed."""

import base64
import contextlib
import functools
import hashlib
import io
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from configs.errors import LockstepError, summarize

Source = Callable[[], bytes]

MAX_PIXELS_KEY = "data.max_image_pixels"
_FORMATS = ("PNG", "JPEG", "WEBP")
_SUFFIXES = {"PNG": "png", "JPEG": "jpg", "MPO": "jpg", "WEBP": "webp"}  # Cameras save MPO under the name of JPEG.
_ORIGIN = "_lockstep_origin"

# A process holds each picture once, however many sessions bring it along.
_KNOWN: "weakref.WeakValueDictionary[str, Picture]" = weakref.WeakValueDictionary()


class BadImage(ValueError):
    """Its text continues "the image"."""


class Picture:
    """Pickling sends its bytes, so no other process needs its file."""

    def __init__(self, name: str, source: Source, size: tuple[int, int] | None = None) -> None:
        self.name = name  # The first 32 hex digits of the file's SHA-256, and its format's suffix.
        self._source = source
        self._size = size
        _KNOWN[name] = self

    @classmethod
    def of(cls, content: bytes, max_pixels: int, source: Source | None = None) -> "Picture":
        """Only the header is read yet. `source` reads the same bytes again; without one they are kept."""
        with _opened(content) as image:
            _check_size(image, max_pixels)
            name = f"{_digest(content)}.{_SUFFIXES[str(image.format)]}"
        known = _KNOWN.get(name)
        return cls(name, source or (lambda: content), known._size if known else None)

    @classmethod
    def of_pixels(cls, image: Image.Image, max_pixels: int) -> "Picture":
        """What `open` gave is the same picture again, unless it has been drawn on."""
        _check_size(image, max_pixels)
        with _decoding():
            picture: Picture | None
            picture, checksum = getattr(image, _ORIGIN, (None, None))
            if picture and picture.size == image.size and checksum == zlib.crc32(image.tobytes()):
                return picture
            return cls.of(_as_png(_upright_rgb(image)), max_pixels)

    def content(self) -> bytes:
        """Its file."""
        content = self._source()
        if not self.name.startswith(_digest(content)):
            raise LockstepError(f"The image {self._source} has changed since the run read it. Start the run again.")
        return content

    @property
    def size(self) -> tuple[int, int]:
        """Upright, as width and height. The first call decodes all of it, and so finds a file that is damaged."""
        if self._size is None:
            self._size = self._pixels().size
        return self._size

    def open(self) -> Image.Image:
        """Upright and in RGB, with white behind what is transparent."""
        image = self._pixels()
        self._size = image.size
        setattr(image, _ORIGIN, (self, zlib.crc32(image.tobytes())))
        return image

    def data_url(self) -> str:
        """As a PNG that any reader decodes to the pixels of `open`."""
        content = self.content()
        with _opened(content) as image:
            is_plain = image.format == "PNG" and image.mode == "RGB" and not image.has_transparency_data
            if not is_plain or ExifTags.Base.Orientation in image.getexif():
                content = _as_png(_upright_rgb(image))
        return f"data:image/png;base64,{base64.b64encode(content).decode()}"

    @functools.cached_property
    def opened_on_arrival(self) -> Any:
        """Unpickled, it is a PIL image. So a picture travels encoded, and a message decodes it once."""
        return _Unopened(weakref.ref(self))

    def _pixels(self) -> Image.Image:
        with _opened(self.content()) as image:
            return _upright_rgb(image)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Picture) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name

    def __deepcopy__(self, memo: Any) -> "Picture":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _known_or_new, (self.name, self.content(), self._size)


class _Unopened:
    def __init__(self, picture: "weakref.ref[Picture]") -> None:
        self._picture = picture

    def __reduce__(self) -> tuple[Any, ...]:
        return Picture.open, (self._picture(),)


def _known_or_new(name: str, content: bytes, size: tuple[int, int] | None) -> Picture:
    return _KNOWN.get(name) or Picture(name, lambda: content, size)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _check_size(image: Image.Image, max_pixels: int) -> None:
    width, height = image.size
    if not width * height:
        raise BadImage("has no pixels.")
    if width * height > max_pixels:
        raise BadImage(f"has {width} x {height} pixels, and {MAX_PIXELS_KEY} is {max_pixels:,}. Scale it down.")


@contextlib.contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    with _decoding(), Image.open(io.BytesIO(content), formats=_FORMATS) as image:
        yield image


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise BadImage(f"has more pixels than {MAX_PIXELS_KEY} allows. Scale it down.") from None
    except Image.UnidentifiedImageError:
        raise BadImage("is no PNG, JPEG or WebP file. Save it as one.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise BadImage(f"is damaged. Save it again. {summarize(error)}") from None


def _upright_rgb(image: Image.Image) -> Image.Image:
    """A copy without metadata."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would cut it off at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}
    return image


def _as_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()
