"""What a user's function is given by name: the step's columns, and hyper-parameters from the config."""

import contextlib
import difflib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from configs.errors import LockstepError, Problems
from configs.user_code import user_traceback
from workers.cluster.faults import is_out_of_memory
from workers.tokens.arrays import Ints
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import (
    DATA_SOURCES,
    OLD_ENTROPY,
    OLD_LOG_PROBS,
    REF_LOG_PROBS,
    STEP,
    STOP_REASONS,
    TOKEN_IDS,
    TURNS,
    Column,
)

# What every kind of function may ask for, by the parameter's name.
OFFERED: Mapping[str, Column[Any]] = {
    column.name: column
    for column in (TURNS, TOKEN_IDS, OLD_LOG_PROBS, OLD_ENTROPY, REF_LOG_PROBS, STOP_REASONS, DATA_SOURCES, STEP)
}


@dataclass(frozen=True)
class Parameters:
    """Those of one function, after its fixed ones."""

    title: str  # The function, as messages name it.
    asked: Sequence[str]  # The offered names that it has.
    own: Sequence[str]  # Its hyper-parameters.
    values: Mapping[str, Any]  # Of those that the config sets.
    kept: Sequence[str] = ()  # Of its hyper-parameters, those that have an offered name and keep their default.

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        title: str,
        fixed: Sequence[str],
        offered: Collection[str],
        settings: Mapping[str, Any],
        key: str,
    ) -> "Parameters":
        """`fixed` are passed by position, whatever it calls them. `settings` are those under `key`."""
        try:
            signature = inspect.signature(function)
        except ValueError:  # Compiled code may have none.
            return cls(title, (), (), {})
        try:
            taken = signature.bind_partial(*fixed).arguments
        except TypeError:
            raise LockstepError(f"{title} must take ({', '.join(fixed)}) first, but takes {signature}.") from None
        asked = []
        own = []
        kept = []
        for name, parameter in signature.parameters.items():
            if name in taken or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            is_offered = name in offered and name not in getattr(function, "keywords", ())  # A partial may set it.
            if is_offered and (parameter.default is parameter.empty or parameter.default is None):
                asked.append(name)
            elif name in settings or parameter.default is not parameter.empty:
                own.append(name)
                if is_offered and name not in settings:
                    kept.append(name)
            else:
                raise LockstepError(
                    f"{title} has the parameter {name}, which nothing fills. Set {key}.{name}, or give it a default."
                    f"{_hint(name, [*offered, *settings])}{_listed(offered)}"
                )
        return cls(title, asked, own, {name: settings[name] for name in own if name in settings}, kept)


def check_all_are_taken(settings: Mapping[str, Any], key: str, functions: Sequence[Parameters]) -> None:
    """`**kwargs` takes none, or it would hide a misspelt one."""
    own = [name for function in functions for name in function.own]
    titles = " or ".join(function.title for function in functions)
    problems = []
    for name in settings:
        if name in own:
            continue
        if any(name in function.asked for function in functions):
            problems.append(f"{key}.{name}: Lockstep itself fills a parameter called {name}. Rename yours.")
        else:
            known = f"Its own are {', '.join(own)}." if own else "Add it to the function, or leave the key out."
            problems.append(f"{key}.{name} is no parameter of {titles}.{_hint(str(name), own)} {known}")
    if problems:
        raise Problems(problems)


def on_the_host(column: Column[Any], batch: TokenBatch, sequences: Ints) -> Any:
    """As a user's function gets it. A column per sequence is cut to `sequences`, of which there is at least one."""
    entries = batch.columns[column]
    if column == STEP:
        return int(entries[0])
    view = entries[sequences] if column.per_sequence else entries.view()
    view.flags.writeable = False  # The update goes on to read it.
    return view


@contextlib.contextmanager
def blaming(title: str) -> Iterator[None]:
    """Around a call of the user's code, and the checks of its result."""
    try:
        yield
    except LockstepError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise LockstepError(f"{title} failed:\n{user_traceback(error)}") from None


def _hint(name: str, candidates: Sequence[Any]) -> str:
    close = difflib.get_close_matches(name, list(map(str, candidates)), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def _listed(offered: Collection[str]) -> str:
    return f" Lockstep fills {', '.join(offered)}." if offered else ""
