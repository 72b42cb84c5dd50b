"""The parts of the rehearsal. Each is a module with `rehearse(quick)`, and runs in a process of its own.

They cannot share one: Triton either compiles or interprets, and a process has one default process group.
"""

import importlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from scripts.rehearsal.triton_setup import triton_path

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Part:
    summary: str
    needs_triton: bool = False
    interprets: bool = False

    def environment(self) -> dict[str, str]:
        path = [str(ROOT), *(triton_path() if self.needs_triton else [])]
        own = {"PYTHONPATH": os.pathsep.join(path), "TRITON_INTERPRET": str(int(self.interprets))}
        return {**os.environ, **own, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


PARTS = {
    "arithmetic": Part("the CUDA branches in bf16 against fp64, with large activations"),
    "graphs": Part("the graphs that a PPO run compiles"),
    "kernels": Part("tree attention compiled for each GPU, within its shared memory", needs_triton=True),
    "interpreter": Part("the same kernels' results against dense attention", needs_triton=True, interprets=True),
    "ranks": Part("a step of a 32B model on 64 fake ranks"),
    "placement": Part("no tensor left on the host, in training and decoding"),
    "layers": Part("the graphs that compiled layers take"),
    "offloading": Part("updates with parked weights and moments, whose copies arrive as late as they may"),
    "waits": Part("host synchronisations and kernel launches, for each micro-batch and decoding step"),
}


def run_here(name: str, quick: bool) -> int:
    """Prints a line per check, and returns the exit status."""
    status = 0
    for finding in importlib.import_module(f"scripts.rehearsal.{name}").rehearse(quick):
        print(f"{'FAULT' if finding.is_fault else 'ok':5}  {name:11}  {finding.subject}: {finding.figure}", flush=True)
        if finding.is_fault:
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(run_here(sys.argv[1], "--quick" in sys.argv))
