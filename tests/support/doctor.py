"""Runs the doctor, and reads its table."""

import os
import re
from pathlib import Path

from tests.support.command import run_command
from trainer.doctor.site import Devices, Options, Site

# Python runs it at the start of every process, Ray's workers too.
_SITE_HOOK = """
import sys
from importlib.machinery import PathFinder

class Injector:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in FAULTS:
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (load(module), exec(FAULTS[name], vars(module)))
        return spec

sys.meta_path.insert(0, Injector)
"""


def run_doctor(folder, *words, **options):
    return run_command(folder, {}, *map(str, words), check=False, launcher=("-m", "trainer.doctor"), **options)


def findings_in(output):
    """Result and finding, by check and subject."""
    lines = [line[2:-2] for line in output.splitlines() if line.startswith("| ")]
    cells = [re.split(r" +\| ", line, maxsplit=3) for line in lines[2:]]
    return {(check, subject): (result, found) for result, check, subject, found in cells}


def with_result(result, output):
    return {key for key, (own, _) in findings_in(output).items() if own == result}


def injecting(folder, faults):
    """A PYTHONPATH under which each module in `faults` ends with that source."""
    (folder / "faults").mkdir()
    (folder / "faults/sitecustomize.py").write_text(f"FAULTS = {faults!r}\n{_SITE_HOOK}")
    return os.pathsep.join([str(folder / "faults"), str(Path(__file__).parents[2])])


def write_program(path, source):
    path.write_text(f"#!/bin/sh\n{source}\n")
    path.chmod(0o755)
    return path


def site_with(found=("cpu", 1, 2), **options):
    defaults = {"device": "auto", "devices": None, "address": None, "storage": None, "sandbox_url": None}
    defaults |= {"engine_pythons": {"vllm": None, "sglang": None}, "timeout": 600}
    return Site(Options(**defaults | options), Path("/unused"), Devices(*found))
