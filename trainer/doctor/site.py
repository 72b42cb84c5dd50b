"""What the user asked to have checked, and what was found there."""

import importlib.util
import json
import os
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

ENGINES = ("vllm", "sglang")


@dataclass(frozen=True)
class Options:
    device: str
    devices: int | None  # Per node.
    engine_pythons: dict[str, str | None]
    address: str | None  # Of a running Ray cluster.
    storage: Path | None
    sandbox_url: str | None
    timeout: float  # Of one check.

    @property
    def ray_init(self) -> dict[str, str]:
        return {"address": self.address or "local"}


@dataclass(frozen=True)
class Devices:
    type: Literal["cuda", "cpu"]
    nodes: int
    per_node: int

    def save(self, folder: Path) -> None:
        (folder / "devices.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, folder: Path) -> "Devices":
        path = folder / "devices.json"
        return cls(**json.loads(path.read_text())) if path.exists() else NO_DEVICES


NO_DEVICES = Devices("cpu", 0, 0)


@dataclass(frozen=True)
class Site:
    options: Options
    shared_folder: Path  # The doctor's own, in the storage that it checks.
    devices: Devices = NO_DEVICES

    def engine_python(self, engine: str) -> str | None:
        """The one that was given, or else this one, or else that of the images or of `scripts/install_engine`."""
        if given := self.options.engine_pythons[engine]:
            return given
        if importlib.util.find_spec(engine):
            return sys.executable
        if self.devices.type == "cuda":  # Those builds are for GPUs.
            installed = Path(os.environ.get("LOCKSTEP_ENGINES") or "~/.cache/lockstep/engines").expanduser()
            for folder in (Path("/opt/engines"), installed):
                python = folder / engine / "bin/python"
                if python.exists():
                    return str(python.absolute())
        return None
