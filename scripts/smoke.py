"""Trains a small random model through the real command: PPO with a resume, then GRPO in each layout and on each engine.

Every GRPO step runs in bf16, and its gradient is compared with plain fp32 `transformers` code on the CPU.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SAMPLES, TOLERANCE = 4, 0.1  # The second is relative, per tensor.
REWARD = "def compute_score(solution_str, **others):\n    return sum(map(str.isalnum, solution_str))\n"
ACTOR = "actor_rollout_ref.actor"
ROLLOUT = "actor_rollout_ref.rollout"


class Check(NamedTuple):
    name: str
    devices: int
    settings: Mapping[str, Any]
    missing: str | None = None
    is_ppo: bool = False


def layout(tensor: int, pipeline: int, *roles: str) -> dict[str, int]:
    sizes = {"tensor_model_parallel_size": tensor, "pipeline_model_parallel_size": pipeline}
    return {f"{role}.{name}": size for role in roles for name, size in sizes.items()}


def checks(pythons: Mapping[str, str | None]) -> Iterator[Check]:
    yield Check("PPO, saved and resumed", 1, {}, is_ppo=True)
    yield Check("PPO, saved and resumed, TP 2 x PP 2", 4, layout(2, 2, ACTOR, "critic"), is_ppo=True)
    for tensor, pipeline, data in [(1, 1, 1), (1, 1, 2), (2, 1, 1), (1, 2, 1), (2, 2, 1), (2, 2, 2)]:
        name = f"GRPO, TP {tensor} x PP {pipeline} x DP {data}"
        yield Check(name, tensor * pipeline * data, layout(tensor, pipeline, ACTOR))
    for engine, python in pythons.items():
        python = python or (sys.executable if importlib.util.find_spec(engine) else None)
        settings = {f"{ROLLOUT}.name": engine, f"{ROLLOUT}.server_python": python, f"{ROLLOUT}.enforce_eager": True}
        missing = None if python else f"not installed; give --{engine}-python"
        yield Check(f"GRPO on {engine}", 1, settings, missing)
        yield Check(f"GRPO on {engine}, from TP 2", 2, settings | layout(2, 1, ACTOR), missing)
    yield Check(
        "The servers' CUDA graphs, the nccl weight transport, separate pools",
        1,
        {},
        "this script has no check for them",
    )


def write_inputs(folder: Path) -> None:
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder / "model")
    sizes: dict[str, Any] = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 257}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True, "eos_token_id": 256}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, initializer_range=0.04)).save_pretrained(
        folder / "model"
    )
    rows = [
        {"prompt": "Write. " * (4 + 6 * n), "data_source": "smoke", "reward_model": {"ground_truth": None}}
        for n in range(4)
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "score.py").write_text(REWARD)


def train(run: Path, device: str, devices: list[str], settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The metrics of the run's steps."""
    common = {
        "actor_rollout_ref.model.path": "model",
        "data": "{train_files:rows.jsonl,train_batch_size:4,max_prompt_length:200,max_response_length:24}",
        ACTOR: "{ppo_max_token_len_per_gpu:300,optim:{clip_grad:1e9}}",
        f"{ROLLOUT}.n": SAMPLES,
        "reward.custom_reward_function.path": "score.py",
        "trainer": f"{{device:{device},precision:bf16,n_gpus_per_node:{len(devices)},save_freq:1,dump_token_ids:true}}",
        "trainer.default_local_dir": run.name,
        "trainer.rollout_data_dir": f"{run.name}/rollouts",
        "trainer.total_training_steps": 1,
    }
    overrides = [f"{key}={value}" for key, value in {**common, **settings}.items()]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "RAY_ADDRESS": "local", "OMP_WAIT_POLICY": "PASSIVE"}
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(devices) if device == "cuda" else ""
    command = [sys.executable, "-m", "trainer.main_ppo_sync", *overrides]
    done = subprocess.run(command, cwd=run.parent, env=environment, capture_output=True, text=True, timeout=1200)
    if done.returncode:
        raise RuntimeError(f"The run ended with code {done.returncode}:\n{(done.stdout + done.stderr)[-4000:]}")
    return [json.loads(line)["data"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def gradient_error(run: Path) -> float:
    """The largest relative error of any tensor. After one step AdamW's momentum is a tenth of the gradient."""
    lines = [json.loads(line) for line in (run / "rollouts/1.jsonl").read_text().splitlines()]
    model = transformers.AutoModelForCausalLM.from_pretrained(run.parent / "model", dtype=torch.float32)
    scores = torch.tensor([line["score"] for line in lines]).view(-1, SAMPLES)
    advantages = (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-6)
    tokens = sum(len(line["response_ids"]) for line in lines)
    for line, advantage in zip(lines, advantages.flatten(), strict=True):
        ids = torch.tensor(line["prompt_ids"] + line["response_ids"])
        first = len(line["prompt_ids"])
        logits = model(ids[None]).logits[0, first - 1 : -1]
        (advantage * torch.nn.functional.cross_entropy(logits, ids[first:], reduction="sum") / tokens).backward()
    expected = {
        f"model.{name}.exp_avg": each.grad / 10 for name, each in model.named_parameters() if each.grad is not None
    }
    saved = {name: torch.empty_like(tensor) for name, tensor in expected.items()}
    dcp.load(saved, checkpoint_id=run / "global_step_1/actor/optimizer", no_dist=True)
    return float(
        torch.stack([(saved[name] - tensor).norm() / tensor.norm() for name, tensor in expected.items()]).max()
    )


def run_check(check: Check, run: Path, device: str, devices: list[str], reference: threading.Lock) -> str:
    if check.is_ppo:
        ppo: dict[str, Any] = {
            "algorithm.use_kl_in_reward": True,
            f"{ACTOR}.fsdp_config": "{param_offload:true,optimizer_offload:true}",
        }
        ppo |= check.settings
        first = train(run, device, devices, ppo)
        both = train(run, device, devices, {**ppo, "trainer.total_training_steps": 2})
        if (
            len(both) != 2
            or both[0] != first[0]
            or not both[1]["critic/values/max"]
            or both[1]["actor/skipped_updates"]
        ):
            raise RuntimeError(f"The second run did not go on from the first: {both}")
        return "step 2 went on from step 1"
    [metrics] = train(run, device, devices, {"algorithm.adv_estimator": "grpo", **check.settings})
    with reference:
        error = gradient_error(run)
        gap = metrics["rollout_corr/log_ppl_abs_diff"]
    result = f"gradient error {error:.3f}, engine's log-prob gap {gap:.4f}"
    if not (error < TOLERANCE and gap < TOLERANCE):
        raise RuntimeError(f"{result}; the limit is {TOLERANCE}")
    return result


class Devices:
    """Checks run side by side, each on devices of its own."""

    def __init__(self, names: list[str]) -> None:
        self._free = list(names)
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def take(self, count: int) -> Iterator[list[str]]:
        with self._changed:
            self._changed.wait_for(lambda: len(self._free) >= count)
            taken, self._free = self._free[:count], self._free[count:]
        try:
            yield taken
        finally:
            with self._changed:
                self._free += taken
                self._changed.notify_all()


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu_smoke", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--devices", type=int, help="how many to use; default: all GPUs, or two CPU processes")
    parser.add_argument("--vllm-python", help="the interpreter of vLLM's environment")
    parser.add_argument("--sglang-python", help="the interpreter of SGLang's environment")
    options, started = parser.parse_args(), time.monotonic()
    count = torch.cuda.device_count() if options.device == "cuda" else options.devices or 2
    if not count:
        parser.error("torch sees no GPU. To run on the CPU, give --device cpu.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") if options.device == "cuda" else None
    names = (visible.split(",")[:count] if visible else [str(index) for index in range(count)])[: options.devices]
    devices, reference = Devices(names), threading.Lock()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")

    def passes(index: int, check: Check) -> bool:
        if reason := check.missing or (
            check.devices > len(names) and f"needs {check.devices} devices, has {len(names)}"
        ):
            print(f"SKIPPED {check.name}: {reason}\n", end="", flush=True)  # One write: other threads print too.
            return True
        try:
            with devices.take(check.devices) as own:
                print(
                    f"passed  {check.name}: {run_check(check, folder / f'run{index}', options.device, own, reference)}",
                    flush=True,
                )
        except (RuntimeError, subprocess.TimeoutExpired) as error:
            print(f"FAILED  {check.name}: {error}", flush=True)
            return False
        return True

    with tempfile.TemporaryDirectory(prefix="lockstep-smoke-") as name, ThreadPoolExecutor(16) as threads:
        write_inputs(folder := Path(name))
        listed = list(checks({"vllm": options.vllm_python, "sglang": options.sglang_python}))
        failures = list(threads.map(passes, range(len(listed)), listed)).count(False)
    print(f"{failures} failed, in {time.monotonic() - started:.0f} s on {len(names)} {options.device} device(s).")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
