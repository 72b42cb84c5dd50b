"""Vision-language models through the real command, against each model's own processor and forward."""

import hashlib
import json
import shutil

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file

from tests.support import plain
from tests.support.command import assert_same_bits, read_lines, read_metrics, read_tensors, read_wandb, run_warm
from tests.support.evaluating import evaluate, outputs
from tests.support.runs import data_in
from tests.support.vision import (
    MAIN,
    RELATED,
    ROWS,
    assert_exact_step,
    banned_ids,
    images_of,
    load_vlm,
    log_probs_of,
    noise,
    own_inputs,
    own_processor,
    own_prompt,
    vision_settings,
)
from trainer import main_sft
from trainer.checkpoints.exports.conversion import convert

GRPO = {
    "algorithm.adv_estimator": "grpo",
    "actor.optim.lr": 1e-3,
    "actor.optim.clip_grad": 1e9,
    "actor.use_kl_loss": True,
    "trainer.total_training_steps": 1,
    "trainer.save_freq": 1,
}
slow = pytest.mark.slow


@pytest.mark.parametrize("name", [*MAIN, *(pytest.param(name, marks=slow) for name in RELATED)])
def test_a_step_equals_the_models_own_forward(name, tiny_vlm, tmp_path):
    model = tiny_vlm(name)
    run_warm(tmp_path, vision_settings(tmp_path, model) | GRPO)
    gradients = assert_exact_step(tmp_path, model)
    assert all(each.any() for key, each in gradients.items() if "patch_embed" in key)

    processor = own_processor(model)
    lines = read_lines(tmp_path / "rollouts/1.jsonl")
    assert len(lines) == 3 * len(ROWS)
    for line in lines:
        text, pictures = ROWS[int(line["row"].rpartition(" ")[2]) - 1]
        first, *others = ({"type": "text", "text": piece} for piece in text.split("<image>"))
        content = [first, *(part for piece in others for part in ({"type": "image"}, piece))]
        images = [noise(*picture) for picture in pictures]
        assert line["prompt_ids"] == own_prompt(processor, [{"role": "user", "content": content}], images)
        assert [each.tobytes() for each in images_of(line, tmp_path / "rollouts")] == [one.tobytes() for one in images]
        assert set(banned_ids(load_vlm(model))).isdisjoint(line["response_ids"])


def layout(devices, tensor=1, pipeline=1, context=1, **others):
    sizes = {"tensor_model": tensor, "pipeline_model": pipeline, "ulysses_sequence": context}
    return {
        "trainer.n_gpus_per_node": devices,
        **{f"actor.{name}_parallel_size": n for name, n in sizes.items()},
        **others,
    }


# With one sequence in a micro-batch, a rank has passes without any image.
ONE_BY_ONE = {"actor.ppo_micro_batch_size_per_gpu": 1}
LAYOUTS = {
    "dp2": layout(2, **ONE_BY_ONE),
    "tp2-pp2": layout(4, tensor=2, pipeline=2),
    "tp2-cp2": layout(4, tensor=2, context=2),
    "dp2-pp2": layout(4, pipeline=2, **ONE_BY_ONE),
    "hybrid-sharding": layout(4, **ONE_BY_ONE, **{"actor.fsdp_config.fsdp_size": 2}),
    "own-pool": {"rollout.enable_resource_pool": True, "model.share_prefixes": False},
}
QUICK_LAYOUTS = [("qwen3_vl", "dp2"), ("qwen3_vl", "tp2-pp2"), ("gemma3", "tp2-cp2")]
SLOW_LAYOUTS = [(name, key) for name in MAIN for key in LAYOUTS if (name, key) not in QUICK_LAYOUTS]


@pytest.mark.parametrize(
    ("name", "key"),
    [
        *(pytest.param(*case, marks=pytest.mark.extended) for case in QUICK_LAYOUTS),
        *(pytest.param(*case, marks=slow) for case in SLOW_LAYOUTS),
    ],
)
def test_every_layout_is_exact(name, key, tiny_vlm, tmp_path):
    run_warm(tmp_path, vision_settings(tmp_path, tiny_vlm(name)) | GRPO | LAYOUTS[key])
    assert_exact_step(tmp_path, tiny_vlm(name))


@slow
def test_experts_are_split_and_their_routes_replayed(tiny_vlm, tmp_path):
    experts = {"actor.expert_model_parallel_size": 2, "actor.router_replay.mode": "R3"}
    run_warm(tmp_path, vision_settings(tmp_path, tiny_vlm("qwen3_vl_moe")) | GRPO | layout(2, **experts))
    assert_exact_step(tmp_path, tiny_vlm("qwen3_vl_moe"))


@pytest.mark.parametrize("name", ["qwen3_vl", pytest.param("gemma3", marks=slow)])
def test_a_dialogue_with_images_is_learnt_with_its_processors_tokens(name, tiny_vlm, tmp_path):
    images = [noise(1), noise(2, (16, 40))]
    for number, image in enumerate(images):
        image.save(tmp_path / f"own{number}.png")
    texts = [("user", "<image>what is it"), ("assistant", "noise"), ("user", "<image>and this"), ("assistant", "too")]
    row = {"messages": [{"role": role, "content": text} for role, text in texts], "images": ["own0.png", "own1.png"]}
    settings = vision_settings(tmp_path, tiny_vlm(name)) | {"data.train_batch_size": 1, "trainer.total_epochs": 1}
    (tmp_path / "train.jsonl").write_text(json.dumps(row))
    run_warm(tmp_path, settings, main=main_sft.main)

    [line], processor = read_lines(tmp_path / "rollouts/1.jsonl"), own_processor(tiny_vlm(name))
    parts = [
        [{"type": "image"}] * (role == "user") + [{"type": "text", "text": text.removeprefix("<image>")}]
        for role, text in texts
    ]
    messages = [{"role": role, "content": own} for (role, _), own in zip(texts, parts, strict=True)]
    last = [*processor.tokenizer.encode("too", add_special_tokens=False), processor.tokenizer.eos_token_id]
    assert line["prompt_ids"] + line["response_ids"] == own_prompt(processor, messages[:3], images) + last
    assert sum(line["response_mask"]) == len("noise") + len("too") + 2
    loss = -log_probs_of(line, load_vlm(tiny_vlm(name)), processor, tmp_path / "rollouts").mean().item()
    assert read_metrics(tmp_path / "run")[1]["train/loss"] == pytest.approx(loss, rel=1e-4)

    dump = {"data.train_files": tmp_path / "rollouts/1.jsonl", "data.min_score": "-inf"}
    dump["trainer.rollout_data_dir"] = tmp_path / "more"
    run_warm(tmp_path, settings | dump | {"trainer.default_local_dir": tmp_path / "again"}, main=main_sft.main)
    assert read_metrics(tmp_path / "again")[1]["train/loss"] == pytest.approx(loss, rel=1e-4)


@slow
@pytest.mark.parametrize(
    "engine", ["embedded", *(pytest.param(name, marks=pytest.mark.engine) for name in ("vllm", "sglang"))]
)
def test_a_teacher_reads_the_images_too(engine, tiny_vlm, server_python, tmp_path):
    student, teacher = tiny_vlm("idefics3" if engine == "vllm" else "qwen3_vl"), tmp_path / "teacher"
    shutil.copytree(student, teacher)
    model = load_vlm(student)
    model.get_output_embeddings().weight.data *= 1.5
    model.save_pretrained(teacher)
    section = "distillation.teacher_models.teacher_model"
    settings = vision_settings(tmp_path, student) | {"distillation.enabled": True, f"{section}.model_path": teacher}
    if engine != "embedded":
        settings[f"{section}.inference"] = f"{{name:{engine},server_python:{server_python(engine)}}}"
    alone = {"distillation.distillation_loss.use_task_rewards": False, "trainer.max_restarts": 0}
    run_warm(tmp_path, settings | alone | {"trainer.total_training_steps": 1})
    lines, processor = read_lines(tmp_path / "rollouts/1.jsonl"), own_processor(student)
    own, theirs = (  # A server leaves the placeholders their probability.
        torch.cat([log_probs_of(line, load_vlm(each), processor, tmp_path / "rollouts", bans) for line in lines])
        for each, bans in [(student, True), (teacher, engine == "embedded")]
    )
    logged = read_metrics(tmp_path / "run")[1]["distillation/reverse_kl"]
    assert logged == pytest.approx((own - theirs).mean().item(), abs=1e-4)


def test_a_critic_reads_the_images_too(tiny_vlm, tmp_path):
    model = tiny_vlm("qwen2_5_vl")
    ppo = {"trainer.total_training_steps": 2, "trainer.save_freq": 1, "critic.optim.clip_grad": 1e9}
    run_warm(tmp_path, vision_settings(tmp_path, model) | ppo | {"critic.optim.lr": 1e-3, "critic.cliprange_value": 9})

    # Its head starts at zero, so only the second step reaches the tower.
    weights = read_tensors(tmp_path / "run/global_step_1/critic/model")
    processor, backbone = own_processor(model), load_vlm(model).model
    backbone.load_state_dict({name[6:]: each for name, each in weights.items() if name.startswith("model.")})
    errors = []
    for line in read_lines(tmp_path / "rollouts/2.jsonl"):
        ids = [*line["prompt_ids"], *line["response_ids"]]
        states = backbone(**own_inputs(backbone, processor, ids, images_of(line, tmp_path / "rollouts")))[0][0]
        values = states[len(line["prompt_ids"]) - 1 : -1] @ weights["score.weight"][0] + weights["score.bias"]
        errors.append(values - line["score"])
    (torch.cat(errors).square().mean() / 2).backward()
    first, second = (read_tensors(tmp_path / f"run/global_step_{step}/critic/optimizer") for step in (1, 2))
    theirs = {name: each.grad for name, each in backbone.named_parameters()}
    ours = {name: 10 * (second[f"model.{name}.exp_avg"] - 0.9 * first[f"model.{name}.exp_avg"]) for name in theirs}
    assert theirs["visual.patch_embed.proj.weight"].any()
    plain.assert_tensors_agree(ours, theirs, 3e-4)


@pytest.mark.parametrize("freezes", [True, False])
def test_an_export_has_the_tower_as_it_was_trained(freezes, tiny_vlm, tmp_path):
    model = tiny_vlm("idefics3")
    options = {"actor.freeze_vision_tower": freezes, "data.mm_processor_kwargs.do_image_splitting": False}
    run_warm(tmp_path, vision_settings(tmp_path, model) | GRPO | options)
    convert(tmp_path / "run", "actor", tmp_path / "export", "float32", None, False)

    base = load_file(model / "model.safetensors")
    exported = load_file(tmp_path / "export/model.safetensors")
    changed = {name for name in base if not torch.equal(base[name], exported[name])}
    assert changed == {name for name in base if not freezes or "text_model" in name or "lm_head" in name}
    trained = read_tensors(tmp_path / "run/global_step_1/actor/model")
    for name, weight in load_vlm(tmp_path / "export").named_parameters():
        assert torch.equal(weight, trained.get(f"model.{name}", weight))
    line = next(line for line in read_lines(tmp_path / "rollouts/1.jsonl") if line["row"].endswith("line 1"))
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "export")
    content = [{"type": "image"}, {"type": "text", "text": "what is it"}]
    assert own_prompt(processor, [{"role": "user", "content": content}], [noise(1)]) == line["prompt_ids"]


@pytest.mark.parametrize("freezes", [False, pytest.param(True, marks=slow)])
def test_an_adapter_is_exact_and_loads_with_peft(freezes, tiny_vlm, tmp_path):
    model = tiny_vlm("qwen3_5")
    lora = {"model.lora_rank": 4, "actor.optim.lr": 1e-2, "trainer.total_training_steps": 2}
    run_warm(tmp_path, vision_settings(tmp_path, model) | GRPO | lora | {"actor.freeze_vision_tower": freezes})
    adapter = tmp_path / "run/global_step_1/actor/lora_adapter"
    matrices = load_file(adapter / "adapter_model.safetensors")
    assert any(each.any() for name, each in matrices.items() if "visual" in name and "lora_B" in name) != freezes
    adapted, processor = PeftModel.from_pretrained(load_vlm(model), adapter).merge_and_unload(), own_processor(model)
    for line in read_lines(tmp_path / "rollouts/2.jsonl"):
        expected = log_probs_of(line, adapted, processor, tmp_path / "rollouts").detach()
        torch.testing.assert_close(torch.tensor(line["rollout_log_probs"]), expected, atol=2e-4, rtol=0)
    metrics = read_metrics(tmp_path / "run")[2]
    assert metrics["training/rollout_probs_diff_max"] < 1e-4 < metrics["actor/kl_loss"]


@pytest.mark.extended
def test_a_resumed_run_has_the_same_bits_and_refuses_other_pictures(tiny_vlm, tmp_path):
    for name, stops in {"whole": [2], "resumed": [1, 2]}.items():
        (tmp_path / name).mkdir()
        for last in stops:
            settings = vision_settings(tmp_path / name, tiny_vlm("gemma3")) | GRPO
            run_warm(tmp_path / name, settings | {"trainer.total_training_steps": last})
    assert_same_bits(tmp_path / "whole", tmp_path / "resumed")
    noise(9).save(tmp_path / "resumed/2.png")
    refused = run_warm(tmp_path / "resumed", settings | {"trainer.total_training_steps": 3}, check=False)
    refused.assert_refused("data.train_files")


SEES_IMAGES = """
def compute_score(solution_str, images, prompt):
    parts = prompt[0]["content"]
    assert isinstance(parts, str) or [part["image"] for part in parts if part["type"] == "image"] == images
    return {"score": len(solution_str), "reds": sum(image.getpixel((0, 0))[0] for image in images)}
"""


def test_rewards_dumps_the_report_and_wandb_have_the_images(tiny_vlm, tmp_path):
    settings = vision_settings(tmp_path, tiny_vlm("qwen2_5_vl")) | GRPO
    (tmp_path / "my_reward.py").write_text(SEES_IMAGES)
    shown = {"data.val_files": tmp_path / "train.jsonl", "trainer.log_val_generations": 4, "trainer.logger": "[wandb]"}
    run_warm(tmp_path, settings | shown | {"trainer.total_training_steps": 2, "trainer.val_before_train": True})

    files = [(tmp_path / f"{seed}.png").read_bytes() for seed in (1, 2, 3)]
    names = {f"{hashlib.sha256(content).hexdigest()[:32]}.png": content for content in files}
    assert {path.name: path.read_bytes() for path in (tmp_path / "rollouts/images").iterdir()} == names
    for line in read_lines(tmp_path / "rollouts/2.jsonl"):
        assert line["reds"] == sum(image.getpixel((0, 0))[0] for image in images_of(line, tmp_path / "rollouts"))
        assert "base64" not in json.dumps(line)
    samples = data_in(tmp_path / "run/report.html")["runs"][0]["samples"]
    assert samples["train"]["thumbnails"].keys() == samples["validation"]["thumbnails"].keys() == names.keys()
    assert read_wandb(tmp_path / "run")
    table = json.loads(next(tmp_path.glob("run/wandb/offline-run-*/files/media/table/val/generations_0*")).read_text())
    assert table["columns"][-1] == "images"
    assert sorted(len(row[-1] or ()) for row in table["data"]) == [0, 1, 1, 2]


@pytest.mark.slow
def test_saved_steps_are_evaluated_and_dumps_scored_again_without_the_data(tiny_vlm, tmp_path):
    settings = vision_settings(tmp_path, tiny_vlm("gemma3")) | GRPO | {"data.val_files": tmp_path / "train.jsonl"}
    (tmp_path / "my_reward.py").write_text(SEES_IMAGES)
    validating = {"trainer.validation_data_dir": tmp_path / "validation", "trainer.test_freq": 1}
    run_warm(tmp_path, settings | validating | {"trainer.total_training_steps": 1, "trainer.save_freq": 1})
    evaluate(tmp_path, "run", "--output", "live")
    assert outputs(tmp_path / "live/1/dumps/1.jsonl") == outputs(tmp_path / "validation/1.jsonl")

    for picture in tmp_path.glob("*.png"):
        picture.unlink()
    reward = {"reward.custom_reward_function.path": "my_reward.py"}
    evaluate(tmp_path, "validation", "--rescore", "--output", "again", settings=reward)
    before, after = (read_lines(tmp_path / folder / "1.jsonl") for folder in ("validation", "again/1/dumps"))
    assert [line["reds"] for line in after] == [line["reds"] for line in before]
    assert sum(len(images_of(line, tmp_path / "again/1/dumps")) for line in after) == 4


SHOWS = """
from PIL import Image

class Screen:
    def reset(self, **row):
        return [{"type": "image", "image": Image.new("RGB", (16, 24), "red")}, {"type": "text", "text": " look"}]

    def get_reward(self):
        return 0.0
"""


@pytest.mark.slow
def test_an_environments_first_observation_has_an_image(tiny_vlm, tmp_path):
    (tmp_path / "screen.py").write_text(SHOWS)
    settings = vision_settings(tmp_path, tiny_vlm("qwen3_vl")) | GRPO | {"trainer.total_training_steps": 1}
    run_warm(tmp_path, settings | {"rollout.environment.factory": "screen.py:Screen", "trainer.save_freq": 1})
    assert_exact_step(tmp_path, tiny_vlm("qwen3_vl"))
    for line in read_lines(tmp_path / "rollouts/1.jsonl"):
        assert images_of(line, tmp_path / "rollouts")[-1].getcolors() == [(16 * 24, (255, 0, 0))]
