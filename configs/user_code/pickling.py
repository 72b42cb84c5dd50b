"""Pickles objects for processes that cannot import the caller's modules."""

import contextlib
import functools
import inspect
import io
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

from ray import cloudpickle

_CACHED_FUNCTION = type(functools.cache(len))


class ByValuePickler(cloudpickle.Pickler):
    """cloudpickle takes what `__main__` defines by value. This one does the same for the given modules."""

    def __init__(self, modules: Mapping[str, ModuleType]) -> None:
        self._output = io.BytesIO()
        super().__init__(self._output)
        self._modules = modules

    def dumps(self, value: Any) -> bytes:
        registered = cloudpickle.list_registry_pickle_by_value()
        added = [module for name, module in self._modules.items() if name not in registered]
        for module in added:
            cloudpickle.register_pickle_by_value(module)
        try:
            self.dump(value)
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)
        return self._output.getvalue()

    def is_by_value(self, module_name: str | None) -> bool:
        return module_name == "__main__" or module_name in self._modules

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and self.is_by_value(value.__name__):
            # As state, which is set after the module exists: modules may import each other.
            return ModuleType, (value.__name__,), members_of(value)
        if isinstance(value, _CACHED_FUNCTION) and self.is_by_value(value.__module__):  # It would go by its name.
            return _cached, (value.__wrapped__, value.cache_parameters())
        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType) and reduced is not NotImplemented:
            # A tool's schema needs them, and the globals that only a hint in quotes names are left behind.
            _, attributes = reduced[2]
            with contextlib.suppress(Exception):
                attributes["__annotations__"] = inspect.get_annotations(value, eval_str=True)
        return reduced


def members_of(module: ModuleType) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if not name.startswith("__")}


def _cached(function: Callable[..., Any], parameters: Mapping[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
