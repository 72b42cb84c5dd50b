"""Reads and checks the entry of an agent that is a command."""

import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from configs.errors import LockstepError
from rollout.agents.commands.variables import RESERVED

_FIELDS = ("name", "command", "env")
_SCRIPTS = (".py", ".sh", ".js", ".mjs", ".ts", ".rb")
_SHELL_OPERATORS = ("|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1")


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]  # The first is the program's absolute path.
    folder: Path
    variables: Mapping[str, str]


def read_command(entry: Mapping[str, Any], folders: Sequence[Path], where: str) -> Command:
    """`folders` are the places of the entry's file: a node may have a copy with only the Python files beside it."""
    if unknown := [str(key) for key in entry if key not in _FIELDS]:
        raise LockstepError(f"{where}: an agent with a command takes {', '.join(_FIELDS)}, but not {unknown[0]}.")
    program, *arguments = _read_words(entry["command"], where)
    variables = _read_variables(entry.get("env"), where)
    folders = [folder for folder in folders if folder.is_dir()] or [Path.cwd()]
    found = _find_program(program, folders, variables.get("PATH"), where)
    script = next((word for word in arguments[:1] if word.endswith(_SCRIPTS) and not word.startswith("-")), "")
    folder = next((folder for folder in folders if os.path.exists(folder / script)), None)  # noqa: PTH110
    if folder is None:
        raise LockstepError(f"{where}: there is no {script} in {folders[-1]}, where the command runs.")
    return Command((found, *arguments), folder, variables)


def _read_words(command: Any, where: str) -> list[str]:
    if isinstance(command, str):
        try:
            command = shlex.split(command)
        except ValueError as error:
            raise LockstepError(f"{where}: its command cannot be split into words: {error}.") from None
        if operators := [word for word in command if word in _SHELL_OPERATORS]:
            raise LockstepError(f"{where}: no shell reads the {operators[0]} in its command. Write [sh, -c, '...'].")
    if not isinstance(command, list) or not command or not all(map(_is_word, command)):
        raise LockstepError(f"{where}: command must be a program and its arguments, such as [python, my_agent.py].")
    return [str(word) for word in command]


def _read_variables(given: Any, where: str) -> dict[str, str]:
    if given is None:
        return {}
    if not isinstance(given, dict):
        raise LockstepError(f"{where}: env must be a mapping of variables' names to their values.")
    for name, value in given.items():
        if not _is_word(name) or name == "" or "=" in str(name) or not _is_word(value):
            raise LockstepError(f"{where}: env.{name} must be a variable's name with a text or a number. Quote it.")
        if name in RESERVED:
            raise LockstepError(f"{where}: env cannot set {name}, which each session sets for itself.")
    return {str(name): str(value) for name, value in given.items()}


def _is_word(value: Any) -> bool:
    """YAML's true and null are none, since their spelling is lost."""
    return type(value) in (str, int, float) and "\0" not in str(value)


def _find_program(program: str, folders: Sequence[Path], search_path: str | None, where: str) -> str:
    """Links are not followed: a virtual environment's interpreter is one."""
    is_path = os.sep in program
    candidates = [str(folder / os.path.expanduser(program)) for folder in folders] if is_path else [program]  # noqa: PTH111
    for candidate in candidates:
        if found := shutil.which(candidate, path=search_path):
            return str(Path(found).absolute())
    if not is_path:
        raise LockstepError(f"{where}: there is no program {program!r} on the PATH. Install it, or give its path.")
    raise LockstepError(f"{where}: {candidates[-1]} is not an executable file.")
