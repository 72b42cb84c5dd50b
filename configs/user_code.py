"""Imports the user's own Python files, and shows their errors without our frames."""

import functools
import importlib
import importlib.util
import sys
import traceback
import zlib
from pathlib import Path
from types import ModuleType

from configs.errors import LockstepError

_OUR_PACKAGES = [Path(__file__).parents[1] / name for name in ("configs", "reward", "rollout", "trainer", "workers")]
_NOT_THE_USERS = (*(f"{folder}/" for folder in _OUR_PACKAGES), "<frozen", str(Path(importlib.__file__).parent))


def import_user_module(location: str, key: str) -> ModuleType:
    """`location` is a file, file://... or pkg://dotted.module. A file runs once, however often it is named."""
    try:
        if location.startswith("pkg://"):
            return importlib.import_module(location.removeprefix("pkg://").replace("/", "."))
        path = Path(location.removeprefix("file://")).expanduser().resolve()
        if not path.is_file() or path.suffix != ".py":
            raise LockstepError(f"{key}: there is no Python file {path}.")
        return _import_file(path)
    except LockstepError:
        raise
    except (Exception, SystemExit) as error:
        raise LockstepError(f"{key}: importing {location} failed.\n{user_traceback(error)}") from None


@functools.cache
def _import_file(path: Path) -> ModuleType:
    sys.path.append(str(path.parent))  # For its siblings.
    # Under its own name where that is free, so that its siblings and its spawned processes find the same module.
    found = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    if found and found.origin and Path(found.origin).resolve() == path:
        return importlib.import_module(path.stem)
    spec = importlib.util.spec_from_file_location(f"lockstep_user_{zlib.crc32(bytes(path)):x}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def user_traceback(error: BaseException) -> str:
    """The exception, after the frames that are not ours or the import system's: the first three and the last three."""
    frames = [
        each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(_NOT_THE_USERS)
    ]
    lines = traceback.format_list(frames)
    shown = lines if len(lines) <= 6 else [*lines[:3], "  ...\n", *lines[-3:]]
    return "".join([*shown, *traceback.format_exception_only(error)]).rstrip()
