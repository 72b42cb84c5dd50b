"""Keeps a user's `reward.py` or `configs/` in the working directory from shadowing our top-level packages.

It also serves the adapter under the name `verl`, ahead of any verl that is installed.
"""

import contextlib
import gc
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from trainer.verl_adapter.finder import VerlFinder

WORKER_HOOK = "trainer.run.import_guard.prepare_worker"

_PACKAGES = {"configs", "reward", "rollout", "workers"}
_ROOT = str(Path(__file__).parents[2])


class _OurPackagesFirst:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [_ROOT]) if name in _PACKAGES else None


def protect_our_packages() -> None:
    for finder in (_OurPackagesFirst, VerlFinder):
        if finder not in sys.meta_path:
            sys.meta_path.insert(0, finder)


def collect_garbage_less_often() -> None:
    """Full collections would take a quarter of the time that importing torch and transformers takes."""
    gc.set_threshold(*gc.get_threshold()[:2], 200)


def prepare_worker() -> None:
    """On a cluster a worker starts in Ray's folder. Relative paths should mean what they mean to the driver."""
    protect_our_packages()
    collect_garbage_less_often()
    with contextlib.suppress(KeyError, OSError):  # This node may not have the folder.
        os.chdir(os.environ["LOCKSTEP_WORKING_FOLDER"])
    # Our other packages are safe to import only now.
    from workers.cluster.open_files import raise_open_file_limit
    from workers.cluster.output import guard_own_output

    guard_own_output()
    raise_open_file_limit()
    if users_hook := os.environ.get("LOCKSTEP_USERS_SETUP_HOOK"):
        pkgutil.resolve_name(users_hook)()
