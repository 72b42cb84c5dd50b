"""Digests an object by what it does: its code, and every value that the code can reach.

A pickle would not do. It holds file names, line numbers, addresses, and sets in the order of this process's hashes.
"""

import contextlib
import dis
import hashlib
import inspect
import pickle
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from configs.credentials import Credential
from configs.secrets import secret_values
from configs.user_code.pickling import ByValuePickler, members_of

_ATOMS = (type(None), type(...), bool, int, float, complex, str)
# Whether these are emitted depends on the lines' layout, or on whether an import is in the same notebook cell.
_FILLERS = {"EXTENDED_ARG", "NOP", "PUSH_NULL"}
_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR"}
_KIND_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_COROUTINE | inspect.CO_GENERATOR
_MOST_SETTINGS = 100  # A larger dict is data.


class Digester:
    """For objects that the pickler has taken. It notes the credentials that it passes, by their variables' names."""

    def __init__(self, pickler: ByValuePickler) -> None:
        self.credentials: list[Credential] = []
        self._pickler = pickler
        self._seen: dict[int, tuple[int, Any]] = {}  # By id. Holding the object keeps its id from being used again.

    def digest(self, value: Any) -> bytes:
        kind = type(value)
        if kind in _ATOMS:
            return _hashed(ascii(value).encode())
        if kind in (bytes, bytearray):
            return _hashed(b"bytes", value)
        if kind is tuple:
            return _hashed(b"tuple", *map(self.digest, value))
        if kind in (set, frozenset):
            return _hashed(b"set", *sorted(map(self._digest_apart, value)))
        if id(value) in self._seen:
            return self.digest(("seen", self._seen[id(value)][0]))
        self._seen[id(value)] = len(self._seen), value
        return self.digest(self._parts(value))

    def _digest_apart(self, value: Any) -> bytes:
        """A set's order must leave no trace in what is numbered later."""
        count = len(self._seen)
        digest = self.digest(value)
        while len(self._seen) > count:
            self._seen.popitem()
        return digest

    def _parts(self, value: Any) -> tuple[Any, ...]:
        torch = sys.modules.get("torch")
        if type(value) is list:
            return "list", *value
        if type(value) is dict:
            self._note_credentials(value)
            return "dict", *value.items()
        if isinstance(value, CodeType):
            return _code_parts(value)
        if isinstance(value, ModuleType):
            return "module", members_of(value) if self._pickler.is_by_value(value.__name__) else value.__name__
        if isinstance(value, FunctionType | type) and self._is_a_librarys(value):
            return "name", value.__module__, value.__qualname__
        if isinstance(value, FunctionType):
            return _function_parts(value)
        if isinstance(value, type):
            return _class_parts(value)
        if torch and isinstance(value, torch.Tensor):  # Its pickle holds an address.
            content = value.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8)
            return "tensor", str(value.dtype), tuple(value.shape), content.numpy().tobytes()
        return self._reduced(value)

    def _is_a_librarys(self, value: FunctionType | type) -> bool:
        """Not if the library has made it around the user's values."""
        if self._pickler.is_by_value(value.__module__) or value.__module__ not in sys.modules:
            return False
        if isinstance(value, type):
            return "<locals>" not in value.__qualname__
        found: Any = sys.modules[value.__module__]
        for name in value.__qualname__.split("."):
            found = getattr(found, name, None)
        return found is value

    def _reduced(self, value: Any) -> tuple[Any, ...]:
        """What pickle would build it from."""
        reduced = self._pickler.reducer_override(value)
        if reduced is NotImplemented:
            reducer = self._pickler.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if not isinstance(reduced, str):
            return tuple(tuple(part) if isinstance(part, Iterator) else part for part in reduced)
        module = getattr(value, "__module__", None)
        if self._pickler.is_by_value(module):
            raise pickle.PicklingError(f"{reduced} can be pickled only by its name in {module}")
        return "name", module, reduced

    def _note_credentials(self, named: dict[Any, Any]) -> None:
        if len(named) <= _MOST_SETTINGS:
            self.credentials += secret_values({name: value for name, value in named.items() if type(value) is str})


def _hashed(*pieces: bytes) -> bytes:
    return hashlib.sha256(b"".join(pieces)).digest()


def _function_parts(function: FunctionType) -> tuple[Any, ...]:
    code = function.__code__
    used = {name: function.__globals__[name] for name in _global_names(code) if name in function.__globals__}
    closure = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable was never set.
            closure[name] = cell.cell_contents
    positional = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    described = function.__name__, function.__doc__, function.__annotations__  # A tool's schema comes from these.
    return "function", described, code, defaults, function.__kwdefaults__, closure, used, vars(function)


def _global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _code_parts(code: CodeType) -> tuple[Any, ...]:
    instructions: list[dis.Instruction] = []
    positions = {}  # A jump to a filler is one to what follows it.
    for instruction in dis.get_instructions(code):
        positions[instruction.offset] = len(instructions)
        if instruction.opname not in _FILLERS:
            instructions.append(instruction)
    steps = []
    for instruction in instructions:
        argument = instruction.argval
        if instruction.opcode in dis.hasjrel:
            argument = positions[argument]
        elif instruction.opcode in dis.hasconst:
            argument = code.co_consts[instruction.arg or 0]
        steps.append((_SYNONYMS.get(instruction.opname, instruction.opname), argument))
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_varnames
    return "code", arguments, code.co_flags & _KIND_FLAGS, *steps


def _class_parts(kind: type) -> tuple[Any, ...]:
    """Other special attributes are Python's or a library's bookkeeping."""
    members = {}
    for name, member in vars(kind).items():
        is_special = name.startswith("__") or name == "_abc_impl"
        if not is_special or isinstance(member, FunctionType) or name in ("__doc__", "__annotations__"):
            members[name] = member
    return "class", kind.__name__, kind.__bases__, members
