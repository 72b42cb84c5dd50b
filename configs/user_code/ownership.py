"""Tells the user's modules from ours and from installed ones."""

import sys
import sysconfig
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from pathlib import Path
from types import ModuleType

OUR_PACKAGES = [Path(__file__).parents[2] / name for name in ("configs", "reward", "rollout", "trainer", "workers")]
# These names never mean a file of the user's. `verl` is the adapter.
OUR_NAMES = {*(folder.name for folder in OUR_PACKAGES), "verl"}

_LIBRARY_FOLDERS = tuple(f"{folder}/" for folder in [*OUR_PACKAGES, sysconfig.get_path("stdlib")])


def is_users(path: str | Path) -> bool:
    folder = f"{path}/"
    return not (folder.startswith(_LIBRARY_FOLDERS) or "/site-packages/" in folder or "/dist-packages/" in folder)


def top_level(module_name: str) -> str:
    return module_name.partition(".")[0]


def file_of(module: object) -> str | None:
    """It is read from the module's dict, as a lazy module would import something to answer."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else None


def place_of(module: ModuleType) -> str | None:
    """Its file, or the folder of a package that has no `__init__.py`."""
    if file := file_of(module):
        return file
    return next(iter(vars(module).get("__path__") or ()), None)


def places_of(spec: ModuleSpec) -> list[str]:
    """A package's folders, or a module's file."""
    if spec.submodule_search_locations:
        return list(spec.submodule_search_locations)
    return [spec.origin] if spec.origin and spec.has_location else []


def compiled_packages() -> set[str]:
    """The imported packages with native code. They can be neither imported twice nor pickled."""
    suffixes = tuple(EXTENSION_SUFFIXES)
    return {
        top_level(name) for name, module in sys.modules.copy().items() if (file_of(module) or "").endswith(suffixes)
    }


def users_modules() -> dict[str, ModuleType]:
    """The imported modules that another process may be unable to import."""
    libraries = compiled_packages() | OUR_NAMES
    found = {}
    for name, module in sys.modules.copy().items():
        if not isinstance(module, ModuleType) or top_level(name) in libraries:
            continue
        place = place_of(module)
        # A module may also be listed under a name that is not its own.
        if place and Path(place).is_absolute() and is_users(place) and vars(module).get("__name__") == name:
            found[name] = module
    return found
