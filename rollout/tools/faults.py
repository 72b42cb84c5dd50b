"""Tells a tool that is broken or cut off from one that has refused what the model asked of it."""

import json

# What code raises for input that it cannot use.
_REFUSALS = (
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    SyntaxError,
    NameError,
    AssertionError,
    RecursionError,
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
)
_REFUSING_STATUSES = (400, 404, 409, 410, 413, 414, 422)
_MAX_CAUSES = 20


def is_the_tools_fault(error: BaseException) -> bool:
    if any(isinstance(each, ConnectionError | TimeoutError) for each in _with_its_causes(error)):
        return True
    if _is_an_error_page(error) or _needs_the_main_thread(error):
        return True
    return not isinstance(error, _REFUSALS) and not _has_refusing_status(error)


def _with_its_causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while len(chain) < _MAX_CAUSES:
        cause = chain[-1].__cause__ or chain[-1].__context__
        if cause is None:
            break
        chain.append(cause)
    return chain


def _has_refusing_status(error: BaseException) -> bool:
    """HTTP clients keep the status on the error or on its response."""
    for holder in (error, getattr(error, "response", None)):
        for name in ("status", "status_code"):
            if getattr(holder, name, None) in _REFUSING_STATUSES:
                return True
    return False


def _is_an_error_page(error: BaseException) -> bool:
    """`response.json()` raises a ValueError for what a proxy sends in place of a service that is down."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    is_from_requests = isinstance(error, OSError)
    return is_from_requests or error.doc.lstrip().lower().startswith(("<html", "<!doctype html"))


def _needs_the_main_thread(error: BaseException) -> bool:
    """A time limit by `signal.alarm` raises a ValueError on a tool's thread, whatever the model has asked."""
    return isinstance(error, ValueError) and "only works in main thread" in str(error)
