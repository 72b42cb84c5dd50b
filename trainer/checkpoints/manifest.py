"""A `global_step_N` folder's own record: the driver's state, and what the folder must hold."""

import dataclasses
import json
import re
import zlib
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from configs.errors import LockstepError, summarize
from rollout.json_values import to_json_value
from trainer.collection.unfinished import UnfinishedGroup
from trainer.data.stream import DataPosition
from trainer.durable import write_atomically
from trainer.learning.learner import LearnerState
from trainer.step_log import Metrics
from workers.training.safe_reading import fingerprint

# 1 had no `origin`, `is_provisional`, `code`, `inherited`, `batch_policy`, `skipped_steps` or rows that are held.
FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"
MARKER = "latest_checkpointed_iteration.txt"


class Damaged(LockstepError):
    pass


@dataclass(frozen=True)
class Progress:
    """The driver's state after a step. There is no random state: every draw follows from the seeds and the step."""

    step: int
    data: DataPosition
    learner: LearnerState
    metrics: Metrics = field(default_factory=dict)  # The step's. A run can be killed before it has logged them.
    batch_policy: Mapping[str, Any] = field(default_factory=dict)  # Its state.
    unfinished: Sequence[UnfinishedGroup] = ()  # They have a file of their own, which `Start` reads.


@dataclass(frozen=True)
class Manifest:
    progress: Progress
    run_id: str  # Also the wandb run's.
    settings: Mapping[str, Any]  # Without credentials.
    architectures: Mapping[str, Mapping[str, Any]]  # By role.
    files: Mapping[str, str]  # The state, the adapters and the ledger, with their fingerprints.
    origin: Mapping[str, str]  # Digests of the models and the rows that the run began with, by config key.
    is_provisional: bool  # No setting asked for this step, so a later checkpoint takes its place.
    code: Mapping[str, str]  # Digests of the user's files and given objects.
    inherited: Mapping[str, str]  # By role: the step that its weights came from, if `origin` is not that step's.

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            stored = json.loads((folder / MANIFEST).read_bytes())
            version = stored["format_version"]
            if version not in range(1, FORMAT_VERSION + 1):
                raise LockstepError(
                    f"{folder} has format {version}; this Lockstep reads up to {FORMAT_VERSION}. Upgrade it."
                )
            if stored.pop("checksum") != _checksum(stored):
                raise Damaged(f"{folder} is damaged: its {MANIFEST} is not as it was written.")
            return cls(
                progress=_progress_in(stored),
                run_id=stored["run_id"],
                settings=dict(stored["settings"]),
                architectures=dict(stored["architectures"]),
                files=dict(stored["files"]),
                origin=dict(stored.get("origin", {})),
                is_provisional=stored.get("is_provisional", False),
                code=dict(stored.get("code", {})),
                inherited=dict(stored.get("inherited", {})),
            )
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise Damaged(f"{folder} is damaged: its {MANIFEST} cannot be read. {summarize(error)}") from None

    def write(self, folder: Path) -> None:
        fields = dataclasses.asdict(
            dataclasses.replace(self, progress=dataclasses.replace(self.progress, unfinished=()))
        )
        del fields["progress"]["unfinished"]
        stored = to_json_value({"format_version": FORMAT_VERSION, **fields.pop("progress"), **fields})
        write_atomically(folder / MANIFEST, [json.dumps(stored | {"checksum": _checksum(stored)}, indent=2), "\n"])

    def has(self, part: str) -> bool:
        """`part` is a subfolder, such as actor/model."""
        return any(name.startswith(f"{part}/") for name in self.files)

    def verify(self, folder: Path, parts: Collection[str]) -> None:
        """`parts` are subfolders or files."""

        def problem(name: str) -> str | None:
            try:
                return None if fingerprint(folder / name) == self.files[name] else f"{name} is not as it was written"
            except OSError as error:
                return f"{name} cannot be read ({error.strerror})"

        names = [name for name in self.files if name in parts or name.rpartition("/")[0] in parts]
        with ThreadPoolExecutor(8) as threads:
            for found in threads.map(problem, names):
                if found:
                    raise Damaged(f"{folder} is damaged: {found}.")


def _progress_in(stored: Mapping[str, Any]) -> Progress:
    data = DataPosition(**stored["data"] | {"deferred": tuple(stored["data"].get("deferred", ()))})
    learner = LearnerState(**stored["learner"])
    metrics = {name: value for name, value in stored["metrics"].items() if value is not None}
    return Progress(int(stored["step"]), data, learner, metrics, dict(stored.get("batch_policy", {})))


def _checksum(stored: Mapping[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(stored).encode()):08x}"


def step_folder(root: Path, step: int) -> Path:
    return root / f"global_step_{step}"


def step_named(folder_name: str) -> int | None:
    match = re.fullmatch(r"global_step_(\d+)", folder_name)
    return int(match[1]) if match else None


def saved_steps(root: Path) -> list[int]:
    """Read from the disk, so limits hold across restarts. A folder without our manifest is not ours to remove."""
    steps = [step_named(path.parent.name) for path in root.glob(f"*/{MANIFEST}")]
    return sorted(step for step in steps if step is not None)
