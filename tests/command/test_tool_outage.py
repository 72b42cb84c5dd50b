"""A run with default settings whose tool's service goes down after the first step."""

import pytest

from tests.support.command import read_lines, read_metrics, run_warm, toy_settings

TOOLS = '''
from pathlib import Path
from rollout.tools import ParsedReply, Tool, ToolCall, ToolResult, register_format

class Search(Tool):
    def call(self):
        """Searches."""
        if Path(__file__).with_name("rollouts").joinpath("1.jsonl").exists():
            raise ConnectionError("the index is down")
        return ToolResult("a" * 200 + "the answer" + "a" * 200, reward=0.5)

    def release(self):
        self.shared.metadata["released"] = True

@register_format("anything")
def anything(text, tools):
    return ParsedReply("", [ToolCall("search", {})])
'''


@pytest.mark.slow
def test_a_tools_whole_result_and_reward_are_trained_on_until_it_is_down(tiny_model, reward_model, tmp_path):
    settings = toy_settings(tmp_path, tiny_model(), rows=8)
    del settings["reward.custom_reward_function.path"]
    (tmp_path / "tools.py").write_text(TOOLS)
    settings |= {
        "rollout.multi_turn": "{enable:true,function_tool_path:tools.py,format:anything,max_assistant_turns:2}",
        "rollout.n": 1,
        "algorithm.adv_estimator": "grpo",
        "data.max_response_length": 700,
        "reward.reward_model.enable": True,
        "reward.reward_model.model_path": reward_model("decoder"),
        "reward.reward_model.rollout.prompt_length": 8,
        "reward.reward_model.rollout.response_length": 8,
        "trainer.total_training_steps": 2,
    }
    run_warm(tmp_path, settings, check=False).assert_refused("calls of the tool search failed", "the index is down")
    called = [line for line in read_lines(tmp_path / "rollouts/1.jsonl") if line["tool_calls"]]
    assert len(called) >= 5 and not (tmp_path / "rollouts/2.jsonl").exists()
    assert (tmp_path / "run/latest_checkpointed_iteration.txt").read_text() == "1"
    for line in called:
        assert line["turn_rewards"] == 0.5 and line["metadata"]["released"]
    metrics = read_metrics(tmp_path / "run")[1]
    assert (
        sum("the answer" in line["output"] for line in called) == len(called) - metrics["rollout/tool_calls/cut/count"]
    )
    assert metrics["reward/truncated/count"] == 0 and metrics["actor/grad_norm"] > 0
