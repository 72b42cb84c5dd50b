"""Which run wrote the dumps or the TensorBoard events in a folder. Several runs may be given the same one."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from configs.schema import TrainerConfig
from trainer.durable import write_atomically


@dataclass(frozen=True)
class Kind:
    mark: str  # The name of the file that holds the owner.
    pattern: str

    def files_in(self, folder: Path) -> list[Path]:
        return sorted(path for path in folder.glob("*") if re.fullmatch(self.pattern, path.name))


DUMPS = Kind(".dumps.owner", r"\d+\.jsonl")
EVENTS = Kind(".events.owner", r"events\.out\.tfevents\..*")


@dataclass(frozen=True)
class Owner:
    """A training run."""

    run_id: str
    run_folder: Path

    @classmethod
    def read(cls, kind: Kind, folder: Path) -> "Owner | None":
        try:
            stored = json.loads((folder / kind.mark).read_bytes())
            return cls(stored["run_id"], (folder / stored["run_folder"]).resolve())
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def write(self, kind: Kind, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        stored = {"run_id": self.run_id, "run_folder": os.path.relpath(self.run_folder, folder)}
        write_atomically(folder / kind.mark, [json.dumps(stored), "\n"])


def tensorboard_folder(config: TrainerConfig) -> Path:
    """An evaluation stays out of a training's charts."""
    default = Path("tensorboard_log", config.project_name, config.experiment_name)
    folder = Path(os.environ.get("TENSORBOARD_DIR") or default)
    if config.val_only and Owner.read(EVENTS, folder):
        return folder / "eval" / config.run_folder.name
    return folder
