"""Finds processes, any of which may end while it is read."""

import contextlib

import psutil


def descendants_with_argument(argument):
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if argument in process.cmdline():
                found.append(process)
    return found
