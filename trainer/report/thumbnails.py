"""Small copies of the samples' images, to put inside the page."""

import base64
import contextlib
from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from trainer.tracking.image_files import as_jpeg, stored_file, thumbnail
from workers.media.picture import Picture

_PER_STEP = 32  # The page names the others.


def thumbnails_of(names: Iterable[str], dumps: Path) -> dict[str, str]:
    """Data URLs by name, of those that can be read."""
    urls = {}
    for name in list(dict.fromkeys(names))[:_PER_STEP]:
        with contextlib.suppress(OSError, ValueError):
            picture = Picture.of(stored_file(dumps, name).read_bytes(), Image.MAX_IMAGE_PIXELS or 0)
            urls[name] = f"data:image/jpeg;base64,{base64.b64encode(as_jpeg(thumbnail(picture.open()))).decode()}"
    return urls
