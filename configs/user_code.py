"""Imports the user's own Python files, and shows their errors without our frames."""

import ast
import contextlib
import functools
import importlib
import importlib.util
import sys
import traceback
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from configs.errors import LockstepError
from configs.user_files import OUR_PACKAGES, locate

_NOT_THE_USERS = (*(f"{folder}/" for folder in OUR_PACKAGES), "<frozen", str(Path(importlib.__file__).parent))


@dataclass(frozen=True)
class UserCode:
    """The user's code of one run."""

    implied: Mapping[str, object]

    @classmethod
    def given(
        cls,
        *,
        reward: Callable[..., Any] | None = None,
        tools: Sequence[Any] = (),
        agents: Mapping[str, Any] | None = None,
        formats: Mapping[str, Any] | None = None,
        estimator: Callable[..., Any] | None = None,
        loss: Callable[..., Any] | None = None,
    ) -> "UserCode":
        if any([reward, tools, agents, formats, estimator, loss]):
            raise LockstepError("Code cannot be given as objects yet. Name its file in the settings.")
        return cls({})

    def settings(self) -> dict[str, object]:
        """The dotted keys that the given objects imply. The user's own settings go on top."""
        return dict(self.implied)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Around the whole run."""
        try:
            yield
        finally:
            _import_file.cache_clear()


def import_user_module(location: str, key: str) -> ModuleType:
    """`location` is a file, file://... or pkg://dotted.module. A file runs once, however often it is named."""
    try:
        if location.startswith("pkg://"):
            return importlib.import_module(location.removeprefix("pkg://").replace("/", "."))
        path = locate(location.removeprefix("file://"))
        if not path.is_file() or path.suffix != ".py":
            raise LockstepError(f"{key}: there is no Python file {path}.")
        if str(path.parent) not in sys.path:  # For its siblings.
            sys.path.append(str(path.parent))
        _check_siblings(path, key)
        return _import_file(path)
    except LockstepError:
        raise
    except (Exception, SystemExit) as error:
        raise LockstepError(f"{key}: importing {location} failed.\n{user_traceback(error)}") from None


def import_user_object(target: str, beside: Path, key: str) -> Any:
    """`target` is module.name. The module may be a file in the folder `beside` or in the working directory."""
    module_name, _, name = target.rpartition(".")
    if not module_name:
        raise LockstepError(f"{key}: {target!r} must be module.name, such as my_file.MyClass.")
    files = [folder / f"{module_name}.py" for folder in (beside, Path())]
    sys.path += [folder for folder in (str(locate(beside)), str(locate("."))) if folder not in sys.path]
    location = next((str(file) for file in files if locate(file).is_file()), f"pkg://{module_name}")
    module = import_user_module(location, key)
    if not hasattr(module, name):
        raise LockstepError(f"{key}: {module_name} has no {name}.")
    return getattr(module, name)


def import_user_function(target: str, key: str) -> Any:
    """`target` is a location as above, a colon and a name."""
    location, _, name = target.rpartition(":")
    if not callable(function := getattr(import_user_module(location, key), name, None)):
        raise LockstepError(f"{key}: {location} has no function {name}.")
    return function


def _check_siblings(path: Path, key: str) -> None:
    """A name means one module in a process, and an installed one, or another file's sibling, may have it."""
    nodes = list(ast.walk(ast.parse(path.read_bytes(), path)))
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    for name in sorted({each.partition(".")[0] for each in imported} - {path.stem, *(p.name for p in OUR_PACKAGES)}):
        siblings = [
            each for each in (path.with_name(f"{name}.py"), path.parent / name / "__init__.py") if each.is_file()
        ]
        found = importlib.util.find_spec(name) if siblings else None
        # A module with no origin comes from an import hook, which is meant to win.
        if found and found.origin and Path(found.origin).resolve() not in [each.resolve() for each in siblings]:
            raise LockstepError(
                f"{key}: {path} would import {found.origin} in place of {siblings[0]}. Rename that one."
            )


@functools.cache
def _import_file(path: Path) -> ModuleType:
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
