"""The error that every layer raises for something the user can fix."""


class LockstepError(Exception):
    """Its message names the key, file or row and the fix. The entry point prints it without a traceback."""


def summarize(error: BaseException) -> str:
    """One line about another library's exception, to quote in a `LockstepError`."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:400]}" if lines else type(error).__name__
