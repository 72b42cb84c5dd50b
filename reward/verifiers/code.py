"""Scores a program by the share of its test cases that it passes, in a sandbox."""

import contextlib
import itertools
import json
import re
import secrets
import sys
import textwrap
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from workers.sandbox.program import PIPE_BYTES, Execution, Sandbox, SandboxOutage

_ALWAYS_RUN = 10  # Cases. The later ones run only while none has failed.
_LONG_NUMBER = re.compile(r"(?<!\d)\d{4301}")  # Python refuses to read or print it by default.
_DIGIT_LIMIT_LOCK = threading.RLock()
_PYTHON_BLOCK = re.compile(r"```(?:python3?|py)[ \t\r]*\n(.*?)(?:```|\Z)", re.DOTALL | re.IGNORECASE)
_ANY_BLOCK = re.compile(r"```[^\n`]*\n(.*?)(?:```|\Z)", re.DOTALL)
_SHAPE = (
    "The ground truth of a code problem must be a dict, or its JSON text, with lists `inputs` and `outputs` of one "
    "length (and optionally `fn_name`), or with a list of Python snippets `assert_case`"
)

# Exit code 0 proves nothing, since a program may exit early. Only reaching the end prints the mark, which comes on
# stdin to be out of the source. The parts are compiled apart, so that an unfinished last line cannot swallow a test.
_HARNESS = """\
def _run_case(scope):
    import json, os, sys
    {lift_digit_limit}
    mark = os.read(0, {mark_length}).decode()
    if {function!r}:
        exec({imports!r}, scope)
        scope["__name__"] = "solution"  # A demonstration under `if __name__ == "__main__"` does not run.
        sys.modules["solution"] = sys.modules["__main__"]
    dumps, given = json.dumps, scope.get({function!r})
    assertions = compile({assertions!r}, "assert_case", "exec")
    exec(compile({code!r}, "solution.py", "exec"), scope)
    exec(assertions, scope)
    result = None
    if {function!r}:
        if hasattr(scope.get("Solution"), {function!r}) and scope.get({function!r}) is given:
            result = getattr(scope["Solution"](), {function!r})(*json.loads({arguments!r}))
        else:
            assert scope.get({function!r}) is not given, "the function is not defined"
            result = scope[{function!r}](*json.loads({arguments!r}))
    for stream in (sys.stdout, sys.__stdout__):
        if not getattr(stream, "closed", True):
            stream.flush()
    with open(1, "w", closefd=False) as output:
        output.write(mark + dumps(result, default=lambda value: value.tolist()) + mark)
    os._exit(0)
_run_case(globals())
"""
_LIFT_DIGIT_LIMIT = 'getattr(__import__("sys"), "set_int_max_str_digits", id)(0)'  # An older Python has no limit.
# Solutions in the style of LeetCode take these for granted. The built-in pow must win over math's.
_IMPORTS = """\
from bisect import *; from collections import *; from copy import *; from functools import *; from heapq import *
from itertools import *; from math import *; from operator import *; from random import *; from re import *
from statistics import *; from string import *; from typing import *; from collections import *
from builtins import abs, compile, pow
import bisect, collections, copy, datetime, functools, heapq, io, itertools, json, math, operator, random, re
import statistics, string, sys
sys.setrecursionlimit(100_000)
"""


@dataclass(frozen=True)
class _Case:
    expected: Any  # None accepts anything.
    assertions: str
    stdin: str = ""
    function: str = ""
    arguments: str = "[]"  # A JSON list.


async def compute_score(solution_str: str, ground_truth: Any, sandbox: Sandbox) -> dict[str, Any]:
    cases = _read_cases(ground_truth)
    code = _extract_code(solution_str)
    # One at a time: with a slot for each sample, none spends its time limit waiting behind another's cases.
    passed: list[bool] = []
    for case in cases:
        if len(passed) >= _ALWAYS_RUN and not all(passed):
            break
        passed.append(bool(code.strip()) and await _passes(code, case, sandbox))
    return {"score": sum(passed) / len(passed), "acc": all(passed)}


def check_ground_truth(ground_truth: Any) -> None:
    _read_cases(ground_truth)


def _extract_code(response: str) -> str:
    if python_blocks := _PYTHON_BLOCK.findall(response):
        return textwrap.dedent(python_blocks[-1])
    if first_block := _ANY_BLOCK.search(response):
        return textwrap.dedent(first_block[1])
    return ""


async def _passes(code: str, case: _Case, sandbox: Sandbox) -> bool:
    if case.function or case.assertions:
        return await _passes_in_harness(code, case, sandbox)
    if _LONG_NUMBER.search(f"{case.stdin} {_as_text(case.expected)}"):
        code = f"{_LIFT_DIGIT_LIMIT}\nexec(compile({code!r}, 'solution.py', 'exec'))"
    execution = await _run(code, case.stdin, case.expected, sandbox)
    return execution.outcome == "finished" and _printed(execution.stdout, case.expected)


async def _passes_in_harness(code: str, case: _Case, sandbox: Sandbox) -> bool:
    mark = secrets.token_hex(16)
    program = _HARNESS.format(
        code=code, mark_length=len(mark), imports=_IMPORTS, lift_digit_limit=_LIFT_DIGIT_LIMIT, **vars(case)
    )
    execution = await _run(program, mark + case.stdin, case.expected, sandbox)
    parts = execution.stdout.split(mark)
    if execution.outcome != "finished" or len(parts) != 3:
        return False
    printed, returned, _ = parts
    if case.function:
        return _returned(returned, case.expected)
    return _printed(printed, case.expected)


async def _run(program: str, stdin: str, expected: Any, sandbox: Sandbox) -> Execution:
    execution = await sandbox.run(program, stdin)
    if execution.may_have_stalled and len(_as_text(expected)) >= PIPE_BYTES:
        raise SandboxOutage(
            "Sandbox Fusion did not take an output as long as this case expects, so a right program would fail too. "
            "Remove such cases, or use the local sandbox."
        )
    return execution


def _printed(stdout: str, expected: Any) -> bool:
    return expected is None or _lines(stdout) == _lines(_as_text(expected))


def _returned(result: str, expected: Any) -> bool:
    """Compared out here, so the program never sees the answer and an object's `__eq__` has no say."""
    try:
        value = json.loads(result, parse_int=Decimal)  # An int of a million digits would take seconds to read.
        if expected is None or expected in (value, [value]):  # APPS and TACO wrap many answers in a list.
            return True
        if not isinstance(expected, str):
            return False
        return bool(value == expected.rstrip("\n") or value == json.loads(expected, parse_int=Decimal))
    except (ValueError, RecursionError):
        return False


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().split("\n")]


@contextlib.contextmanager
def _numbers_of_any_length() -> Iterator[None]:
    """For the ground truth only. The limit belongs to the process, so it is put back."""
    with _DIGIT_LIMIT_LOCK:
        limit = sys.get_int_max_str_digits()
        sys.set_int_max_str_digits(0)
        try:
            yield
        finally:
            sys.set_int_max_str_digits(limit)


@_numbers_of_any_length()
def _as_text(value: Any) -> str:
    """A list is lines, and a list within it is the words of a line."""
    if value is None:
        return ""
    if not isinstance(value, list):
        return str(value)
    lines = []
    for line in value:
        words = line if isinstance(line, list) else [line]
        lines.append(" ".join(map(str, words)) + "\n")
    return "".join(lines)


@_numbers_of_any_length()
def _read_cases(truth: Any) -> list[_Case]:
    if isinstance(truth, str):
        try:
            truth = json.loads(truth)
        except ValueError as error:
            raise ValueError(f"{_SHAPE}, but this text cannot be read as JSON: {error}.") from None
    if not isinstance(truth, Mapping):
        raise ValueError(f"{_SHAPE}, but this is of type {type(truth).__name__}.")
    # Parquet gives each row the fields of all rows, so null and empty mean absent.
    inputs = _plain_list(truth, "inputs")
    outputs = _plain_list(truth, "outputs")
    snippets = _plain_list(truth, "assert_case")
    function = truth.get("fn_name") or ""
    if not isinstance(function, str) or (function and not function.isidentifier()):
        raise ValueError(f"{_SHAPE}, but `fn_name` is {function!r}, which is no function's name.")
    if not all(snippet is None or isinstance(snippet, str) for snippet in snippets):
        raise ValueError(f"{_SHAPE}, but `assert_case` holds something other than text.")
    lengths = {len(values) for values in (inputs, outputs, snippets) if values}
    if len(lengths) > 1:
        raise ValueError(f"{_SHAPE}, but its lists have the lengths {sorted(lengths)}.")
    has_assertions = any(snippet and snippet.strip() for snippet in snippets)
    has_outputs = any(output is not None for output in outputs)
    if not has_assertions and not (inputs and has_outputs):
        raise ValueError(f"{_SHAPE}, but this has no test case.")
    if not inputs:
        function = ""  # The assertions call it themselves.
    cases = []
    for given, expected, snippet in itertools.zip_longest(inputs, outputs, snippets):
        if function:
            cases.append(_Case(expected, snippet or "", function=function, arguments=_arguments(given)))
        else:
            cases.append(_Case(expected, snippet or "", stdin=_as_text(given)))
    return cases


def _plain_list(truth: Mapping[str, Any], key: str) -> list[Any]:
    values = truth.get(key)
    if values is None:
        return []
    if not isinstance(values, list | tuple) and not getattr(values, "ndim", 0):
        raise ValueError(f"{_SHAPE}, but `{key}` is of type {type(values).__name__}.")
    try:  # Tuples and arrays become lists, as a program's result does.
        return list(json.loads(json.dumps(values, default=lambda value: value.tolist())))
    except (AttributeError, TypeError):
        raise ValueError(f"{_SHAPE}, but `{key}` holds something that JSON cannot.") from None


def _arguments(given: Any) -> str:
    if isinstance(given, str):
        try:
            given = [json.loads(line) for line in given.split("\n") if line.strip()]
        except ValueError:
            raise ValueError(
                f"With `fn_name`, each of the ground truth's `inputs` must be a list of arguments, or text with one "
                f"JSON argument on each line, but one is {given[:100]!r}."
            ) from None
    if given is None:
        return "[]"
    return json.dumps(given if isinstance(given, list) else [given])
