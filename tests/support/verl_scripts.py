"""The override lines of real verl launch scripts, where the shared folder is beside the checkout."""

import json
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[3] / "shared/reference/verl-overrides.jsonl"

# With the key that each is refused for.
NOT_BUILT = {
    "examples/otb_trainer/run_qwen3_8b_fsdp.sh": "adv_estimator=optimal_token_baseline",
    "examples/mtp_trainer/run_mimo_7b_mtp_megatron.sh": "mtp.enable_train",
    "examples/ascend_extras/grpo_trainer/run_qwen3_next_80b_fsdp.sh": "trainer.device=npu",
    "examples/sglang_multiturn/gsm8k_toolcall_shaping/run_gsm8k_grpo_toolcall_shaping.sh": "data.sampler.class_path",
}


def script_parameters():
    if not SCRIPTS.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"needs {SCRIPTS.name} in ../shared/reference"))]
    scripts = [json.loads(line) for line in SCRIPTS.read_text().splitlines()]
    assert len(scripts) == 31
    return [pytest.param(script, id=script["script"].removeprefix("examples/")) for script in scripts]
