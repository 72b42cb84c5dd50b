"""Runs either trainer as a command of its own, and watches its memory."""

import contextlib
import hashlib
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from scripts.benchmarking.workloads import Bench

_CONSTRAINTS = Path(__file__).parents[2] / "constraints.txt"


class RunFailed(RuntimeError):
    pass


@dataclass(frozen=True)
class Run:
    steps: list[dict[str, float]]  # Each with Lockstep's names of metrics.
    peak_gib: float  # On a CPU the resident memory of all its processes, and on a GPU what torch reserved there.
    seconds_to_start: float
    seconds_per_step: float  # By the clock outside it, so with the logging between steps.


def as_overrides(settings: Mapping[str, Any]) -> list[str]:
    return [f"{key}={'null' if value is None else value}" for key, value in settings.items()]


def run_lockstep(
    bench: Bench, name: str, settings: Mapping[str, Any], *flags: str, checkout: Path | None = None
) -> Run:
    """`checkout` holds another version to run."""
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=bench.folder))
    overrides = as_overrides({**settings, "trainer.default_local_dir": folder, "trainer.save_freq": -1})
    variables = {"PYTHONPATH": str(checkout.absolute())} if checkout else {}
    return _run([sys.executable, "-m", "trainer.main_ppo_sync", *flags, *overrides], bench, folder, **variables)


def run_trl(bench: Bench, name: str, job: Mapping[str, Any]) -> Run:
    folder = Path(tempfile.mkdtemp(prefix=f"trl-{name}-", dir=bench.folder))
    python = with_trl(bench.options.vllm_python if job["config"].get("use_vllm") else sys.executable)
    job = {"model": bench.model, "precision": bench.precision, "folder": str(folder), **job}
    return _run([python, "-m", "scripts.benchmarking.trl_peer", json.dumps(job, default=str)], bench, folder)


def with_trl(python: str) -> str:
    """An interpreter with that one's packages and TRL. Nothing is installed into that one."""
    if python == sys.executable and importlib.util.find_spec("trl"):
        return python
    [pin] = re.findall(r"(?m)^trl==\S+", _CONSTRAINTS.read_text())
    folder = Path.home() / ".cache/lockstep/trl" / hashlib.sha256(f"{python} {pin}".encode()).hexdigest()[:12]
    own = str(folder / "bin/python")
    if not (folder / "installed").exists():
        print(f"Installing {pin} into {folder}.", flush=True)
        subprocess.run([python, "-m", "venv", "--clear", folder], check=True)
        packages = subprocess.check_output([python, "-c", "import site; print(*site.getsitepackages(), sep='\\n')"])
        (next(folder.glob("lib/*/site-packages")) / "base.pth").write_bytes(packages)
        subprocess.run([own, "-m", "pip", "install", "--quiet", pin], check=True)
        (folder / "installed").touch()
    return own


def _run(command: Sequence[str], bench: Bench, folder: Path, **variables: str) -> Run:
    environment = {**os.environ, "RAY_ADDRESS": "local", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}
    environment |= variables
    log = folder / "output.log"
    metrics = folder / "metrics.jsonl"
    started = time.time()
    peak = 0
    first_ended = 0.0
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=bench.folder, env=environment, stdout=output, stderr=output) as process,
    ):
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(process.pid)
                peak = max(peak, sum(each.memory_info().rss for each in [root, *root.children(recursive=True)]))
            with contextlib.suppress(FileNotFoundError):
                first_ended = first_ended or metrics.stat().st_mtime
            time.sleep(0.25)
    if process.returncode:
        raise RunFailed(f"It ended with code {process.returncode}; see {log}. {_last_error(log)}")
    steps = [json.loads(line)["data"] for line in metrics.read_text().splitlines()]
    on_gpu = steps[-1].get("actor/perf/max_memory_reserved_gb")
    per_step = (metrics.stat().st_mtime - first_ended) / max(len(steps) - 1, 1)
    first_began = first_ended - steps[0].get("timing_s/step", 0)
    return Run(steps, on_gpu or peak / 2**30, first_began - started, per_step)


def _last_error(log: Path) -> str:
    return next((line[:300] for line in log.read_text().splitlines()[::-1] if "Error" in line), "")
