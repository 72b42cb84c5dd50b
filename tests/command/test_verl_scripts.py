"""Real launch scripts through the command, with only the model, data, sizes, devices, engine and logger changed."""

import pytest

from tests.support.command import read_metrics, run_warm, write_rows
from tests.support.verl_scripts import NOT_BUILT, script_parameters

# Files of verl's repository.
LACKING = {
    "examples/gdpo_trainer/run_qwen3_8b_fsdp.sh": "rlla.py",
    **dict.fromkeys(
        [
            "examples/sglang_multiturn/run_qwen2.5-3b_gsm8k_multiturn.sh",
            "examples/sglang_multiturn/run_qwen2.5-3b_gsm8k_tool_agent_mlflow.sh",
            "examples/sglang_multiturn/gsm8k_toolcall_shaping/run_gsm8k_grpo_toolcall_shaping.sh",
        ],
        "examples/sglang_multiturn/config",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("script", script_parameters())
def test_it_trains_a_step_or_is_refused_for_what_it_needs(script, tiny_model, reward_model, tmp_path):
    name, keys = script["script"], [line.partition("=")[0].lstrip("+") for line in script["overrides"]]
    rows = write_rows(tmp_path / "rows.jsonl", 4, source="math_dapo")
    has_experts = any("expert" in key for key in keys)
    small = {
        "model.path": tiny_model("mixtral" if has_experts else "llama"),
        "data.train_files": rows,
        "data.val_files": rows,
        "data.train_batch_size": 2,
    }
    small |= {"data.max_prompt_length": 40, "data.max_response_length": 8, "trainer.total_training_steps": 1}
    small |= {
        "trainer.nnodes": 1,
        "trainer.n_gpus_per_node": 1,
        "rollout.name": "embedded",
        "trainer.logger": "console",
    }
    by_ending = {
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
        "expert_model_parallel_size": 1,
        "ulysses_sequence_parallel_size": 1,
        "context_parallel_size": 1,
        "rollout.prompt_length": 40,
        "rollout.response_length": 8,
        "rollout.name": "embedded",
        "critic.model.path": tiny_model(),
        "reward_model.model_path": reward_model("decoder"),
    }
    small |= {key: value for key in keys for ending, value in by_ending.items() if key.endswith(ending)}
    finished = run_warm(tmp_path, small, *script["hydra_flags"], *script["overrides"], check=False)
    if reason := LACKING.get(name) or NOT_BUILT.get(name):
        finished.assert_refused(reason)
    else:
        assert finished.code == 0, finished.output
        [folder] = tmp_path.glob("checkpoints/*/*")
        assert read_metrics(folder)[1]["actor/skipped_updates"] == 0
