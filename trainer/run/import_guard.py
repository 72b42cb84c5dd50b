"""Keeps a user's `reward.py` or `configs/` in the working directory from shadowing our top-level packages.

It also serves the adapter under the name `verl`, ahead of any verl that is installed.
"""

import gc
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
    for name in _PACKAGES & sys.modules.keys():
        file = getattr(sys.modules[name], "__file__", None)
        if file is None or Path(file).resolve().parent != Path(_ROOT, name).resolve():
            raise ImportError(f"Lockstep has a package called {name}, and so is {sys.modules[name]}. Rename that.")
    for finder in (_OurPackagesFirst, VerlFinder):
        if finder not in sys.meta_path:
            sys.meta_path.insert(0, finder)


def collect_garbage_less_often() -> None:
    """Full collections would take a quarter of the time that importing torch and transformers takes."""
    gc.set_threshold(*gc.get_threshold()[:2], 200)


def prepare_worker() -> None:
    protect_our_packages()
    collect_garbage_less_often()
    # Our other packages are safe to import only now.
    from workers.cluster.actors import settle_worker
    from workers.cluster.processes.open_files import raise_open_file_limit
    from workers.cluster.processes.output import guard_own_output

    guard_own_output()
    raise_open_file_limit()
    settle_worker()
