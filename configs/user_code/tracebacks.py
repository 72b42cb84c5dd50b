"""Shows an error of the user's code without our frames."""

import importlib
import traceback
from pathlib import Path

from configs.user_code.ownership import OUR_PACKAGES

_NOT_THE_USERS = (*(f"{folder}/" for folder in OUR_PACKAGES), "<frozen", str(Path(importlib.__file__).parent))


def user_traceback(error: BaseException) -> str:
    """The exception, after the frames that are not ours or the import system's: the first three and the last three."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = traceback.format_list([each for each in frames if not each.filename.startswith(_NOT_THE_USERS)])
    if len(lines) > 6:
        lines = [*lines[:3], "  ...\n", *lines[-3:]]
    return "".join([*lines, *traceback.format_exception_only(error)]).rstrip()
