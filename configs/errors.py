"""The error that every layer raises for something the user can fix."""

from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

from configs.secrets import masker

P = ParamSpec("P")
R = TypeVar("R")


class LockstepError(Exception):
    """Its message names the key, file or row and the fix. The entry point prints it without a traceback."""


def summarize(error: BaseException) -> str:
    """One line about another library's exception, to quote in a `LockstepError` or to a model."""
    lines = masker().in_error(str(error).strip()[:10_000]).splitlines()
    return f"{type(error).__name__}: {lines[0][:400]}" if lines else type(error).__name__


def summarize_with_ending(error: BaseException) -> str:
    """For NCCL and the compilers, whose messages begin with a place and end with the cause."""
    error = getattr(error, "inner_exception", error)  # torch.compile wraps it, and ends with advice on debugging.
    lines = [line.strip() for line in str(error).strip().splitlines()[1:] if line.strip()]
    return " | ".join([summarize(error), *(line[:300] for line in lines[-3:])])


def first_few(names: Sequence[str], limit: int) -> str:
    """For a message. It counts the names that it leaves out."""
    more = f"; and {len(names) - limit:,} more" if len(names) > limit else ""
    return "; ".join(names[:limit]) + more


class Problems(LockstepError):
    def __init__(self, messages: Sequence[str]) -> None:
        super().__init__(list(messages))
        self.messages = list(messages)

    def __str__(self) -> str:
        if len(self.messages) == 1:
            return self.messages[0]
        listed = [f"{number}. {text}".replace("\n", "\n   ") for number, text in enumerate(self.messages, 1)]
        return "\n".join([f"There are {len(listed)} problems.", *listed])


class Findings:
    """Goes on after a failed check, so that one start reports every problem."""

    def __init__(self) -> None:
        self._messages: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._messages)

    def add(self, message: str) -> None:
        if message not in self._messages:
            self._messages.append(message)

    def attempt(self, check: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R | None:
        """None if it failed. After a finding, any other kind of error is taken to follow from that one."""
        try:
            return check(*args, **kwargs)
        except LockstepError as error:
            messages = error.messages if isinstance(error, Problems) else [str(error)]
            for message in messages:
                self.add(message)
        except Exception:
            if not self:
                raise
        return None

    def raise_any(self) -> None:
        if self:
            raise Problems(self._messages)
