"""The images of a folder of dumps: `images/<name>`, each once, whichever steps show it."""

import io
import re
from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from trainer.data.images import DUMPED_IMAGES
from trainer.durable import replacing
from workers.media.picture import Picture
from workers.media.reading import picture_file

_NAME = re.compile(r"[0-9a-f]{32}\.(?:png|jpg|webp)")
_THUMBNAIL_SIDE = 192


def store(dumps: Path, pictures: Iterable[Picture], as_thumbnails: bool = False) -> None:
    for picture in set(pictures):
        path = dumps / DUMPED_IMAGES / picture.name
        if not path.exists():
            with replacing(path) as partial:
                path.parent.mkdir(parents=True, exist_ok=True)
                partial.write_bytes(as_jpeg(thumbnail(picture.open())) if as_thumbnails else picture.content())


def named_in(dump_files: Iterable[Path]) -> set[str]:
    names: set[str] = set()
    for path in dump_files:
        names.update(_NAME.findall(path.read_text("utf-8")))
    return names


def copy_for(dump: Path, old_folder: Path) -> None:
    """Gives a dump that was made from another the images that both name."""
    names = [name for name in named_in([dump]) if stored_file(old_folder, name).exists()]
    store(dump.parent, [stored_picture(old_folder, name) for name in names])


def stored_file(dumps: Path, name: str) -> Path:
    """Dumps that were moved aside into `earlier/<number>` have left their images two folders up."""
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r:.80} is not the name of an image")
    paths = [folder / DUMPED_IMAGES / name for folder in (dumps, *dumps.absolute().parents[:2])]
    return next(filter(Path.exists, paths), paths[0])


def stored_picture(dumps: Path, name: str) -> Picture:
    return Picture(name, picture_file(stored_file(dumps, name)))


def thumbnail(image: Image.Image) -> Image.Image:
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return image


def as_jpeg(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=80)
    return file.getvalue()
