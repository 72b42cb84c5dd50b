"""Keeps a user's `reward.py` or `configs/` in the working directory from shadowing our top-level packages."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

WORKER_HOOK = "trainer.import_guard.protect_our_packages"

_PACKAGES = {"configs", "reward", "rollout", "workers"}
_ROOT = str(Path(__file__).parent.parent)


class _OurPackagesFirst:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [_ROOT]) if name in _PACKAGES else None


def protect_our_packages() -> None:
    if _OurPackagesFirst not in sys.meta_path:
        sys.meta_path.insert(0, _OurPackagesFirst)
