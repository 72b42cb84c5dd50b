"""Times Lockstep and TRL's GRPO trainer in turns, on the same work. Run nothing else meanwhile."""

import argparse
import importlib.metadata
import json
import platform
import re
import sys
import tempfile
from pathlib import Path

import torch

from configs.errors import LockstepError
from scripts.benchmarking import curriculum, curves, ledger, servers, steps, tail
from scripts.benchmarking.models import DENSE, FAMILIES, save_random_model
from scripts.benchmarking.running import RunFailed
from scripts.benchmarking.workloads import SMOLLM2, SMOLVLM, Bench
from workers.cluster.devices.device import has_fast_bf16
from workers.cluster.processes.cores import usable_cores

_DEFAULT = ["short", "long", "ppo", "agent"]
_OTHERS = [
    *FAMILIES,
    "vision",
    "tail",
    "tail_accuracy",
    "drafts",
    "scale",
    "vllm",
    "sglang",
    "curves",
    "curriculum",
    "ledger",
]


def describe_machine(device: str) -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    instructions = torch.backends.cpu.get_cpu_capability()
    cpu = f"{usable_cores()} cores of {name[1] if name else platform.machine()}, {instructions}"
    versions = (f"{package} {importlib.metadata.version(package)}" for package in ("torch", "transformers", "ray"))
    return f"{torch.cuda.get_device_name() if device == 'cuda' else cpu}; {', '.join(versions)}"


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: {' '.join(_DEFAULT)}; also: {' '.join(_OTHERS)}")
    parser.add_argument("--model", help=f"default: {SMOLLM2}; on a GPU, random weights in Qwen2.5-1.5B's shape")
    parser.add_argument("--gsm8k", metavar="FILE", help="with question and answer; default: made-up text as long")
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each side, in turns (default: 2)")
    parser.add_argument("--steps", type=int, default=2, help="timed steps per run, after the first (default: 2)")
    parser.add_argument("--prompts", type=int, default=1, help="multiplies the prompts per step")
    parser.add_argument("--no-trl", action="store_true", help="time Lockstep alone")
    parser.add_argument("--trl-settings", type=json.loads, metavar="JSON", help="of GRPOConfig; default: search")
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT", help="another version to time too")
    parser.add_argument("--vllm-python", help="for the vllm part, and for trying TRL's vLLM mode")
    parser.add_argument("--sglang-python", help="for the sglang part")
    parser.add_argument("--folder", type=Path, help="for the runs and their logs; default: a temporary one")
    options = parser.parse_args()
    unknown = set(options.parts) - {*_DEFAULT, *_OTHERS}
    if unknown:
        parser.error(f"No part is called {', '.join(unknown)}.")
    if options.baseline and not (options.baseline / "trainer/main_ppo_sync.py").exists():
        parser.error(f"--baseline: {options.baseline} is no checkout of Lockstep.")
    if min(options.rounds, options.steps, options.prompts) < 1:
        parser.error("--rounds, --steps and --prompts must be at least 1.")
    return options


def _precision(asked: str, device: str) -> str:
    if asked != "auto":
        return asked
    return "bf16" if has_fast_bf16(device) else "fp32"


def _model(asked: str | None, device: str, folder: Path) -> str:
    """A Hub id or an absolute path, since the runs have another working folder."""
    if asked:
        model = asked
    elif device == "cuda":
        model = save_random_model(folder / "model", DENSE)
    else:
        model = SMOLLM2
    return str(Path(model).absolute()) if Path(model).exists() else model


def main() -> None:
    options = _parse_options()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    folder = options.folder or Path(tempfile.mkdtemp(prefix="lockstep-benchmark-"))
    folder.mkdir(parents=True, exist_ok=True)
    precision = _precision(options.precision, device)
    model = _model(options.model, device, folder)
    bench = Bench(folder.absolute(), model, device, precision, options)
    models = "random models" if options.parts and {*FAMILIES, "tail"} >= set(options.parts) else model
    models = SMOLVLM if options.parts == ["vision"] and not options.model else models
    print(f"{describe_machine(device)}; {precision}; {models}. The runs are in {folder}.", flush=True)
    for part in options.parts or _DEFAULT:
        try:
            if part == "curves":
                curves.compare(bench)
            elif part == "curriculum":
                curriculum.compare(bench)
            elif part == "tail":
                tail.compare_steps(bench)
            elif part == "tail_accuracy":
                tail.compare_accuracy(bench)
            elif part == "ledger":
                ledger.measure(bench.folder)
            elif part in ("vllm", "sglang"):
                servers.measure(bench, part)
            else:
                steps.compare(bench, part)
        except (RunFailed, LockstepError) as error:
            sys.exit(f"{part}: {error}")


if __name__ == "__main__":
    main()
