"""Real launch scripts through the command, with only the model, data, sizes, devices, engine and logger changed.

Files of verl's repository that a script names get stand-ins at the same paths.
"""

import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import transformers

from tests.support.command import read_metrics, run_warm, write_rows
from tests.support.models import CHAT_TEMPLATE, load_plain
from tests.support.verl_scripts import NOT_BUILT, script_parameters
from tests.support.vision import noise

# The first pattern that a model's name has gives its tiny form.
VISION_MODELS = {
    r"Qwen3\.5-\d+B-A": "qwen3_5_moe",
    r"Qwen3\.5": "qwen3_5",
    r"Qwen3-VL-\d+B-A": "qwen3_vl_moe",
    "Qwen3-VL": "qwen3_vl",
    r"Qwen2\.5-VL|GLM-4\.1V|MiniCPM-o": "qwen2_5_vl",
}
TEXT_MODELS = {
    "Qwen3-Next": "qwen3_next",
    r"Qwen3-\d+B-(A|MoE)": "qwen3_moe",
    "DeepSeek-V|Kimi": "deepseek_v3",
    "Hy3": "glm4_moe",
    "Nemotron": "nemotron_h",
    "Qwen3": "qwen3",
    "Qwen2": "qwen2",
    "": "llama",
}
# Their keys are fine, but not their model or their rows.
UNSUPPORTED_INPUTS = {
    "grpo_trainer/run_glm4_1v_9b_fsdp.sh": "is a glm4v model",
    "grpo_trainer/run_qwen3_5_2b_video_fsdp.sh": "no video or audio",
}
SOURCES = ["openai/gsm8k", "hiyouga/geometry3k"]  # They choose the teachers.
REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    return {"score": len(solution_str), "accuracy_reward": solution_str.count("a"), "format_reward": len(solution_str)}
"""
DATASET = "from verl.utils.dataset.rl_dataset import RLHFDataset\n"
OWN_CONFIG = """
hydra: {searchpath: [file://verl/trainer/config]}
defaults: [ppo_trainer, _self_]
actor_rollout_ref: {rollout: {multi_turn: {enable: true, max_assistant_turns: 2}}}
"""
TOOL = "from verl.tools.base_tool import BaseTool\n\nclass Check(BaseTool):\n    pass\n"
TOOLS = """
tools:
  - class_name: script_tool.Check
    config: {type: native}
    tool_schema:
      type: function
      function: {name: check, description: Checks, parameters: {type: object, properties: {}, required: []}}
"""


@pytest.fixture
def shrunk_model(tiny_model, tiny_vlm):
    def folder(name):
        for patterns, tiny in [(VISION_MODELS, tiny_vlm), (TEXT_MODELS, tiny_model)]:
            if kinds := [kind for pattern, kind in patterns.items() if re.search(pattern, name)]:
                return tiny(kinds[0])

    return folder


def write_script_rows(script, folder, has_images):
    path = write_rows(folder / "rows.jsonl", 8)
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    noise(0).save(folder / "picture.png")
    for index, row in enumerate(rows):
        row["data_source"] = SOURCES[index % 2]
        row["reward_model"] = {"ground_truth": str(index)}
        if "video" in script.name:
            row |= {"prompt": [{"role": "user", "content": "<video>what"}], "videos": [{"video": "film.mp4"}]}
        elif has_images and index % 2:
            row |= {"prompt": [{"role": "user", "content": f"<image>row {index}"}], "images": ["picture.png"]}
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_stand_ins(script, folder, model):
    """Returns the settings that they need."""
    settings = {}
    by_key = {
        "reward.custom_reward_function.path": REWARD,
        "data.custom_cls.path": DATASET,
        "rollout.multi_turn.tool_config_path": TOOLS,
    }
    files = {script.settings[key]: text for key, text in by_key.items() if key in script.settings}
    if "own-config-file" in script.needs:
        path, name = (flag.partition("=")[2] for flag in script.flags)
        files |= {f"{path}/{name}.yaml": OWN_CONFIG, "script_tool.py": TOOL}
        listing = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
        settings["model.custom_chat_template"] = json.dumps(listing + CHAT_TEMPLATE.replace("\n", " "))
    for name, text in files.items():
        assert not Path(name).is_absolute()
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    if adapter := script.settings.get("model.lora_adapter_path"):
        adapted = peft.get_peft_model(load_plain(model), peft.LoraConfig(r=2, target_modules="all-linear"))
        adapted.save_pretrained(folder / adapter)
    return settings


@pytest.mark.parametrize("script", script_parameters(quick="grpo_trainer/run_qwen3_vl_30b_moe_veomni.sh"))
def test_it_trains_a_step_or_is_refused_for_what_it_needs(script, shrunk_model, reward_model, tmp_path):
    model = shrunk_model(script.settings["model.path"])
    if "GLM-4.1V" in script.settings["model.path"]:
        model = shutil.copytree(model, tmp_path / "model")
        transformers.Glm4vConfig().save_pretrained(model)
    has_images = (model / "preprocessor_config.json").exists()
    assert has_images == bool({"vision", "multimodal"} & set(script.needs))
    assert "moe" not in script.needs or "expert" in (model / "config.json").read_text()
    rows = write_script_rows(script, tmp_path, has_images)
    small = {"model.path": model, "data.train_files": rows, "data.val_files": rows, "data.train_batch_size": 4}
    small |= {"data.max_prompt_length": 60, "data.max_response_length": 8, "data.val_max_samples": 2, "rollout.n": 2}
    small |= {"trainer.nnodes": 1, "trainer.n_gpus_per_node": 1, "trainer.device": "cpu", "rollout.name": "embedded"}
    small |= {"trainer.total_training_steps": 1, "trainer.logger": "console", "trainer.default_local_dir": "run"}
    sizes = ["parallel_size", "fsdp_size", "engine.tp", "engine.pp", "engine.ep", "engine.cp"]
    small |= script.replacing(dict.fromkeys(sizes, 1) | {"rollout.prompt_length": 60, "rollout.response_length": 8})
    small |= script.replacing({"rollout.name": "embedded", "inference.name": "embedded", "distillation.nnodes": 0})
    small |= script.replacing({"critic.model.path": model, ".model_path": model})
    small |= script.replacing({"reward_model.model_path": reward_model("decoder")})
    small |= write_stand_ins(script, tmp_path, model)
    finished = run_warm(tmp_path, small, *script.flags, *script.overrides, check=False)
    if reason := (NOT_BUILT | UNSUPPORTED_INPUTS).get(script.name):
        finished.assert_refused(reason)
    else:
        assert finished.code == 0, finished.output
        assert read_metrics(tmp_path / "run")[1]["actor/skipped_updates"] == 0
