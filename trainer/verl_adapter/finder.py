"""Makes up the `verl` modules. A name is loaded when it is asked for, so a scorer never imports what an agent needs."""

import functools
import importlib
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from trainer.verl_adapter.names import ADVICE, MODULES


def _lineage(name: str) -> list[str]:
    """`a.b.c`, `a.b` and `a`."""
    return [name.rsplit(".", cuts)[0] for cuts in range(name.count(".") + 1)]


# The parents of a module with advice exist too, so that an import gets as far as that advice.
_EXISTING = set(MODULES)
for _name in (*MODULES, *ADVICE):
    _EXISTING.update(_lineage(_name)[1:])


def _refusal(name: str) -> str:
    advice = next(ADVICE[each] for each in _lineage(name) if each in ADVICE)
    return f"Lockstep has no {name}. {advice}"


def _attribute(module: str, name: str) -> Any:
    if name in MODULES.get(module, ()):
        return getattr(importlib.import_module(MODULES[module][name]), name)
    if f"{module}.{name}" in _EXISTING:
        return importlib.import_module(f"{module}.{name}")
    raise AttributeError(_refusal(f"{module}.{name}"))


class VerlFinder:
    """Every module is a package: `from module import missing` then looks for a submodule, and gets the advice."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "verl":
            return None
        if name not in _EXISTING:
            # Not a ModuleNotFoundError, which `from ... import` would replace with a message of its own.
            raise ImportError(_refusal(name), name=name)
        return ModuleSpec(name, cls, is_package=True)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        name = module.__name__
        vars(module).update(__all__=list(MODULES.get(name, ())), __getattr__=functools.partial(_attribute, name))
