"""Images on real servers, from tools and for judges, through the real command."""

import pytest
import torch

from tests.support.command import read_lines, read_metrics, run_command, run_warm
from tests.support.manual import block
from tests.support.vision import assert_exact_step, load_vlm, log_probs_of, noise, own_processor, vision_settings

GRPO = {"algorithm.adv_estimator": "grpo", "actor.use_kl_loss": True, "actor.optim.clip_grad": 1e9}
# A random model writes no call, so the agent makes them. Two sessions in three get the same picture back.
AGENT = """
from rollout.agents.builtin import tool_message
from rollout.tools import ToolCall

async def looks_closer(episode):
    chat = episode.conversation()
    await chat.reply(max_tokens=3)
    box = {"left": 0, "top": 0, "right": 500 + 500 * (episode.id.session_id == 1), "bottom": 500}
    call = ToolCall("zoom", box)
    await chat.reply(tool_message(call, await episode.tools.run(call)), max_tokens=4)
"""
SEES_THE_TOOLS_IMAGE = """
def compute_score(solution_str, messages):
    parts = [part for each in messages if isinstance(each["content"], list) for part in each["content"]]
    sides = sum(max(part["image"].size) for part in parts if part["type"] == "image")
    return {"score": sum(map(ord, solution_str)) % 7, "sides": sides}
"""
slow = pytest.mark.slow


def agent_settings(folder, model):
    (folder / "my_agent.py").write_text(AGENT)
    (folder / "agents.yaml").write_text("- {name: closer, _target_: my_agent.looks_closer}")
    (folder / "tools.yaml").write_text(block("# zoom.yaml").replace("512", "24"))
    return vision_settings(folder, model) | {
        "data.max_response_length": 160,
        "rollout.agent.agent_loop_config_path": folder / "agents.yaml",
        "rollout.agent.default_agent_loop": "closer",
        "rollout.multi_turn.tool_config_path": folder / "tools.yaml",
    }


@pytest.mark.parametrize(
    "name", ["gemma3", "qwen3_5", *(pytest.param(name, marks=slow) for name in ("qwen2_5_vl", "qwen3_vl", "idefics3"))]
)
def test_a_tools_images_are_trained_on_exactly_at_mask_zero(name, tiny_vlm, tmp_path):
    one_step = {"trainer.total_training_steps": 1, "trainer.save_freq": 1}
    settings = agent_settings(tmp_path, tiny_vlm(name))
    (tmp_path / "my_reward.py").write_text(SEES_THE_TOOLS_IMAGE)
    run_warm(tmp_path, settings | GRPO | one_step)
    assert_exact_step(tmp_path, tiny_vlm(name))
    lines = read_lines(tmp_path / "rollouts/1.jsonl")
    for line in lines:
        assert len(line["response_images"]) == bool(line["prompt_images"]) and sum(line["response_mask"]) <= 7
        [answer] = [message for message in line["messages"] if message["role"] == "tool"]
        assert line["sides"] == 24 * len(line["response_images"])
        if line["prompt_images"]:
            assert answer["content"][0] == {"type": "image", "image": line["response_images"][0]}
    assert len({name for line in lines for name in line["response_images"]}) == 6


# vLLM's other models import torchvision, which its CPU environment lacks.
SERVED = [
    ("vllm", "idefics3"),
    ("sglang", "qwen2_5_vl"),
    pytest.param("sglang", "qwen3_vl", marks=slow),
]


@pytest.mark.engine
@pytest.mark.parametrize(("engine", "name"), SERVED)
def test_a_server_follows_the_tower_as_it_trains(engine, name, server_python, tiny_vlm, tmp_path):
    """Every step shows the same pictures, so features that a server had kept would be stale."""
    model = tiny_vlm(name)
    server = {"rollout.name": engine, "rollout.server_python": server_python(engine), "rollout.limit_images": 3}
    steps = {"trainer.total_training_steps": 3, "actor.optim.lr": 1e-2, "trainer.max_restarts": 0}
    run_command(tmp_path, agent_settings(tmp_path, model) | GRPO | server | steps)
    metrics = read_metrics(tmp_path / "run")
    assert all(step["training/rollout_probs_diff_max"] < 2e-3 for step in metrics.values())
    assert metrics[3]["actor/kl_loss"] > 0.01
    own, processor = load_vlm(model), own_processor(model)
    for line in read_lines(tmp_path / "rollouts/1.jsonl"):
        sampled = torch.tensor(line["rollout_log_probs"])[torch.tensor(line["response_mask"]) > 0]
        expected = log_probs_of(line, own, processor, tmp_path / "rollouts").detach()
        torch.testing.assert_close(sampled, expected, atol=1e-2, rtol=0)


@pytest.mark.engine
@slow
def test_a_server_that_expands_a_prompt_otherwise_stops_the_run(server_python, tiny_vlm, tmp_path):
    server = {"rollout.name": "vllm", "rollout.server_python": server_python("vllm")}
    server["rollout.engine_kwargs.vllm.mm_processor_kwargs.do_image_splitting"] = False
    finished = run_command(tmp_path, vision_settings(tmp_path, tiny_vlm("idefics3")) | GRPO | server, check=False)
    assert finished.code == 1 and "into other tokens than the trainer" in finished.output, finished.output


@pytest.mark.parametrize("engine", ["embedded", pytest.param("vllm", marks=[pytest.mark.engine, slow])])
def test_a_judge_sees_the_rows_images(engine, request, tiny_vlm, tmp_path):
    settings = vision_settings(tmp_path, tiny_vlm("qwen2_5_vl")) | {"trainer.total_training_steps": 1}
    del settings["reward.custom_reward_function.path"]
    judge = {
        "reward.reward_model.enable": True,
        "reward.reward_model.model_path": tiny_vlm("idefics3"),
        "reward.reward_model.rollout.name": engine,
        "reward.reward_model.rollout.response_length": 6,
        "reward.reward_model.rollout.ignore_eos": True,
        "reward.judge.template": "'judge {images} by {response}'",
        "reward.on_error": 0,
        "algorithm.adv_estimator": "grpo",
        "rollout.agent.max_failure_ratio": 1,
    }
    if engine != "embedded":
        judge["reward.reward_model.rollout.server_python"] = request.getfixturevalue("server_python")(engine)
    refused = run_warm(tmp_path, settings | judge | {"reward.reward_model.rollout.limit_images": 1}, check=False)
    refused.assert_refused("train.jsonl, line 3", "there are 2 images", "limit_images")
    run_warm(
        tmp_path, settings | judge | {"reward.judge.pattern": "'(?s)^()'", "+reward.judge.choices": "{}"}, check=False
    )

    own, processor = load_vlm(tiny_vlm("idefics3")), own_processor(tiny_vlm("idefics3"))
    pictures = {"line 1": [noise(1)], "line 2": [noise(2)]}
    lines = [line for line in read_lines(tmp_path / "rollouts/1.jsonl") if line["row"][-6:] in pictures]
    assert len(lines) == 6
    for line in lines:
        text = f"<start>user\njudge <image> by {line['output']}<end>\n<start>assistant\n"
        inputs = processor(text=[text], images=[pictures[line["row"][-6:]]], return_tensors="pt")
        ids = own.generate(**inputs, do_sample=False, max_new_tokens=6, eos_token_id=-1)[0, -6:]
        assert line["judge_replies"] == [processor.tokenizer.decode(ids, skip_special_tokens=True)]
