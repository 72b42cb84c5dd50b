"""The override lines of real verl launch scripts, where the shared folder is beside the checkout."""

import json
from pathlib import Path

import pytest

_FOLDER = Path(__file__).parents[3] / "shared/reference"
_COUNTS = {"verl-overrides.jsonl": 31, "verl-frontier-scripts.jsonl": 42}

# With the key that each is refused for.
NOT_BUILT = {
    "otb_trainer/run_qwen3_8b_fsdp.sh": "adv_estimator=optimal_token_baseline",
    "mtp_trainer/run_mimo_7b_mtp_megatron.sh": "mtp.enable_train",
    "mtp_trainer/run_mimo_7b_mtp_rl_vllm_sgl_megatron.sh": "mtp.enable_train",
    "mtp_trainer/run_mimo_7b_mtp_fully_async_megatron_multinode.sh": "async_training",
    "sglang_multiturn/gsm8k_toolcall_shaping/run_gsm8k_grpo_toolcall_shaping.sh": "data.sampler.class_path",
}


class Script:
    def __init__(self, record):
        self.name = record["script"].removeprefix("examples/")
        self.needs, self.flags, self.overrides = record["needs"], record["hydra_flags"], record["overrides"]
        pairs = (line.lstrip("+").removeprefix("actor_rollout_ref.").partition("=") for line in self.overrides)
        self.settings = {key: value for key, _, value in pairs}

    @property
    def corrections(self):
        """What it needs at its real size: a GPU for an NPU, and a size that verl refuses too put right."""
        corrections = self.replacing({"trainer.device": "cuda"})
        if self.name == "grpo_trainer/run_qwen3_235b_a22b_megatron.sh":
            corrections["rollout.data_parallel_size"] = 8  # For its expert_parallel_size of 64.
        return corrections

    def replacing(self, by_ending):
        """New values for those of its keys that end so."""
        return {key: value for key in self.settings for ending, value in by_ending.items() if key.endswith(ending)}


def script_parameters(names=None, quick=None):
    """With `quick`, all the others are slow."""
    if not all((_FOLDER / name).exists() for name in _COUNTS):
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"needs {' and '.join(_COUNTS)} in {_FOLDER}"))]
    scripts = []
    for name, count in _COUNTS.items():
        lines = (_FOLDER / name).read_text().splitlines()
        assert len(lines) == count
        scripts += [Script(json.loads(line)) for line in lines]
    chosen = [script for script in scripts if names is None or script.name in names]
    assert names is None or len(chosen) == len(names)
    return [
        pytest.param(script, id=script.name, marks=[pytest.mark.slow] if quick not in (None, script.name) else [])
        for script in chosen
    ]
