"""Geometry3K (Lu et al. 2021, MIT licence), with a prompt that asks for the form that its scorer rewards."""

import json
from pathlib import Path

from configs.errors import LockstepError
from configs.schema import DataConfig
from trainer.data.reading.files import Record, read_records
from trainer.prepare.rows import asking, row_of
from workers.media.picture import BadImage
from workers.media.reading import PictureReader

SOURCE = "hiyouga/geometry3k"
INSTRUCTION = r"Reason step by step between <think> and </think>. Then put the final answer in \boxed{}."


def make(folder: Path, **files: str) -> None:
    """`files` are by split, and take the Hub's place."""
    (folder / "images").mkdir()
    sources = files or {split: f"{SOURCE}@{split}" for split in ("train", "test")}
    for split, source in sources.items():
        with (folder / f"{split}.jsonl").open("w") as file:
            for record in read_records(source, f"--{split}" if files else "data.prepare"):
                problem, answer = record.columns.get("problem"), record.columns.get("answer")
                if not isinstance(problem, str) or not isinstance(answer, str) or not record.columns.get("images"):
                    raise LockstepError(
                        f"{record.origin}: it needs text in problem and answer, and images, but has "
                        f"{list(record.columns)}. A file with prompt and reward_model columns needs no preparing."
                    )
                row = row_of(SOURCE, asking(f"{problem} {INSTRUCTION}"), answer)
                print(json.dumps(row | {"images": _saved_images(record, folder)}), file=file)


def _saved_images(record: Record, folder: Path) -> list[str]:
    paths = []
    for given in record.columns["images"]:
        try:
            picture = PictureReader(DataConfig.max_image_pixels, record.folder).read(given)
        except BadImage as error:
            raise LockstepError(f"{record.origin}: an image {error}") from None
        paths.append(f"images/{picture.name}")
        (folder / paths[-1]).write_bytes(picture.content())
    return paths
