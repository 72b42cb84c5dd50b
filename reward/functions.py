"""Finds the function that scores a sample: the user's, or a built-in one."""

import functools
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from configs.errors import LockstepError
from configs.schema import RewardFunctionConfig
from reward import gsm8k

BUILT_IN: dict[str, Callable[[str, Any], bool]] = {"openai/gsm8k": gsm8k.is_correct}

_KEY = "reward.custom_reward_function"


def built_in_score(data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]) -> bool:
    return BUILT_IN[data_source](solution_str, ground_truth)


def load_function(config: RewardFunctionConfig) -> "functools.partial[Any]":
    if config.path is None:
        return functools.partial(built_in_score)
    try:
        module = _import(config.path)
    except LockstepError:
        raise
    except (Exception, SystemExit) as error:
        raise LockstepError(f"{_KEY}.path: importing {config.path} failed.\n{user_traceback(error)}") from None
    function = getattr(module, config.name, None)
    if not callable(function):
        raise LockstepError(f"{_KEY}.name: {config.path} has no function {config.name}.")
    return functools.partial(function, **config.reward_kwargs)


def _import(location: str) -> ModuleType:
    if location.startswith("pkg://"):
        return importlib.import_module(location.removeprefix("pkg://").replace("/", "."))
    path = Path(location.removeprefix("file://")).expanduser().resolve()
    # Under a name of its own, since the file may well be called reward.py.
    spec = importlib.util.spec_from_file_location("lockstep_user_reward", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise LockstepError(f"{_KEY}.path: there is no Python file {path}.")
    sys.path.append(str(path.parent))  # For its siblings.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def user_traceback(error: BaseException) -> str:
    """The exception, after the last frames that are not ours or the import system's."""
    ours = (str(Path(__file__).parent), "<frozen", str(Path(importlib.__file__).parent))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    return "".join([*traceback.format_list(frames[-5:]), *traceback.format_exception_only(error)]).rstrip()
