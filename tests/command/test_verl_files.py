"""A verl user's agent loop, tool, parser and reward function, together through the real command."""

import json

import pytest

from tests.support.command import read_lines, read_metrics, run_warm, toy_settings

LOOP = """
import json
from verl.experimental.agent_loop.agent_loop import register
from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
from verl.experimental.agent_loop.tool_parser import FunctionCall, ToolParser
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse

class Count(BaseTool):
    async def execute(self, instance_id, parameters, **kwargs):
        return ToolResponse(text=f"#### {parameters['tokens']}"), self.config["reward"], {}

@ToolParser.register("always")
class Always(ToolParser):
    async def extract_tool_calls(self, responses_ids, tools=None):
        arguments = json.dumps({"tokens": len(responses_ids)})
        return "", [FunctionCall(name=tools[0].function.name, arguments=arguments)]

@register("brief")
class Brief(ToolAgentLoop):
    async def run(self, sampling_params, **kwargs):
        short = {"max_tokens": self.config.actor_rollout_ref.rollout.custom.tokens, "ignore_eos": True}
        output = await super().run(sampling_params | short, **kwargs)
        output.extra_fields["sample"] = kwargs["session_id"]
        if kwargs["index"] == 0:
            output.response_logprobs = None
        return output
"""
REWARD = """
import sys
from verl.utils.reward_score import gsm8k

def compute_score(data_source, solution_str, ground_truth, extra_info):
    assert "torch" not in sys.modules and extra_info["num_turns"] == 4
    return gsm8k.compute_score(solution_str, "3", score=10.0) + sum(extra_info["tool_rewards"]) + extra_info["sample"]
"""


@pytest.mark.extended
def test_verl_files_train_a_step(tiny_model, tmp_path):
    settings = toy_settings(tmp_path, tiny_model(), rows=2)
    schema = {"type": "function", "function": {"name": "count", "description": "Counts."}}
    tool = {"class_name": "my_loop.Count", "config": {"type": "native", "reward": 0.5}, "tool_schema": schema}
    (tmp_path / "my_loop.py").write_text(LOOP)
    (tmp_path / "my_reward.py").write_text(REWARD)
    (tmp_path / "tools.yaml").write_text(json.dumps({"tools": [tool]}))
    (tmp_path / "loops.yaml").write_text(json.dumps([{"name": "brief", "_target_": "my_loop.Brief"}]))
    settings |= {
        "rollout.agent": "{agent_loop_config_path:loops.yaml,default_agent_loop:brief}",
        "rollout.multi_turn": "{tool_config_path:tools.yaml,format:always,max_assistant_turns:2}",
        "+actor_rollout_ref.rollout.custom.tokens": 3,
        "algorithm.adv_estimator": "grpo",
        "data.max_response_length": 80,
        "trainer.total_training_steps": 1,
    }
    run_warm(tmp_path, settings)
    lines, metrics = read_lines(tmp_path / "rollouts/1.jsonl"), read_metrics(tmp_path / "run")[1]
    assert [line["score"] for line in lines] == [10.5, 11.5, 12.5] * 2
    assert [sum(line["response_mask"]) for line in lines] == [6] * 6
    assert sum(line["rollout_log_probs"] is None for line in lines) == 3
    assert metrics["actor/grad_norm"] > 0 and metrics["training/rollout_probs_diff_max"] < 1e-4
