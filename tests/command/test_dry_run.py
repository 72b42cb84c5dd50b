"""`trainer.dry_run`, through the entry point."""

import json
import logging
import re
import shutil

import pyarrow.parquet
import pytest
import ray
import transformers

from tests.support.command import toy_settings, write_rows
from tests.support.published import published
from tests.support.sessions import overrides
from tests.support.verl_scripts import NOT_BUILT, script_parameters
from tests.support.vision import encoded, noise
from trainer.main_ppo_sync import main
from trainer.prepare import prepare

# The published shapes of Qwen2.5-7B, 0.5B and 32B.
LARGE = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
LARGE |= {"num_attention_heads": 28, "num_key_value_heads": 4, "tie_word_embeddings": False}

SMALL = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "vocab_size": 151936}
SMALL |= {"num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True}
LARGEST = LARGE | {"hidden_size": 5120, "intermediate_size": 27648, "num_hidden_layers": 64}
LARGEST |= {"num_attention_heads": 40, "num_key_value_heads": 8}


@pytest.fixture
def dry_run(tiny_model, tmp_path, capsys, monkeypatch):
    """On a model folder without weights. Returns the exit code and the output."""
    model = shutil.copytree(tiny_model(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    settings = toy_settings(tmp_path, model, rows=7) | {"trainer.dry_run": True}
    for name in ("handlers", "propagate", "level"):  # The entry point sets them.
        monkeypatch.setattr(logger := logging.getLogger("lockstep"), name, getattr(logger, name))
    monkeypatch.setattr(ray, "init", lambda **options: pytest.fail("a dry run started Ray"))
    monkeypatch.chdir(tmp_path)

    def run(changes, *flags, base=settings):
        return main([*flags, *overrides(base | changes)]), "".join(capsys.readouterr())

    return run


def test_the_plan_counts_what_a_run_would_do_and_writes_nothing(dry_run, tiny_model, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model())
    first = tokenizer.apply_chat_template([{"role": "user", "content": "row 0"}], add_generation_prompt=True)
    shortest = len(first["input_ids"])  # Rows 1 and 4 have two more, and rows 2 and 5 four.
    changes = {"data.train_batch_size": 2, "trainer.total_epochs": 3, "data.max_prompt_length": shortest + 2}
    changes |= {"data.filter_overlong_prompts": True, "actor.ppo_mini_batch_size": 1, "actor.ppo_epochs": 2}
    code, output = dry_run(changes | {"trainer.critic_warmup": 3, "trainer.save_freq": 4})
    assert code == 0, output
    for line in [
        "actor_rollout_ref.rollout: 1 embedded replica(s) of 1 device(s)",
        "6 step(s) of 2 prompts x 3",
        "16 optimizer update(s) of the actor, 4 per step",
        "0 validation(s) and 2 scheduled checkpoint(s)",
        f"train: 5 rows, 2 dropped (limit {shortest + 2}); tokens: min {shortest}, p50 {shortest + 2}",
        "row 0",
        "gives 1.6 for 'I do not know.'",
        "It should fit.",
    ]:
        assert line in output, output
    assert not (tmp_path / "run").exists() and not (tmp_path / "rollouts").exists()


def test_a_cluster_that_is_not_there_and_advice_that_works(dry_run, tmp_path):
    transformers.Qwen2Config(**LARGE, dtype="bfloat16").save_pretrained(tmp_path / "model")
    job = {"trainer.device": "cuda", "trainer.precision": "auto", "trainer.nnodes": 2, "trainer.n_gpus_per_node": 8}
    job |= {"rollout.name": "vllm", "rollout.tensor_model_parallel_size": 2, "rollout.gpu_memory_utilization": 0.9}
    job |= {"data.max_response_length": 2000, "trainer.device_memory_gb": 40, "reward.trial_rows": 0}
    code, output = dry_run(job)
    assert code == 0, output
    assert "2 node(s) x 8 cuda device(s) of 40 GiB, computing in bfloat16" in output
    assert "DP 16, 7,615,616,512 parameters" in output and "8 vllm replica(s) of 2 device(s)" in output
    [advice] = [line for line in output.splitlines() if "The generation needs about" in line]
    changes = dict(word.replace("actor_rollout_ref.", "").split("=") for word in advice.split("with: ")[1].split())
    assert "It should fit." in dry_run(job | changes)[1]


OWN_POOL = {"ref.enable_resource_pool": True, "ref.nnodes": 1, "ref.n_gpus_per_node": 3}
OWN_POOL |= {"ref.ulysses_sequence_parallel_size": 1}
AS_IN_VERL = {"actor.megatron.pipeline_model_parallel_size": 1, "actor.fsdp_config.ulysses_sequence_parallel_size": 2}


@pytest.mark.parametrize(
    ("given", "roles"),
    [({}, 3), (AS_IN_VERL | OWN_POOL | {"actor.fsdp_config.fsdp_size": 4}, 2)],
    ids=["plain", "verl's spellings, a pool of three, and too few shards"],
)
def test_three_layouts_that_fit_are_printed_to_paste(given, roles, dry_run, tmp_path):
    shape = transformers.Qwen2Config(**LARGEST, dtype="bfloat16", max_position_embeddings=131072)
    shape.save_pretrained(tmp_path / "model")
    job = {"trainer.device": "cuda", "trainer.precision": "auto", "trainer.nnodes": 8, "trainer.n_gpus_per_node": 8}
    job |= {"rollout.name": "vllm", "rollout.tensor_model_parallel_size": 4, "reward.trial_rows": 0, "rollout.n": 64}
    job |= {"data.max_response_length": 128000, "algorithm.use_kl_in_reward": True} | given
    output = dry_run(job)[1]
    assert "The actor update needs about" in output and "The critic update needs about" in output
    lines = output.partition("These layouts fit")[2].splitlines()[1:7]
    assert len(set(lines)) == 6 and not re.search("offload|gpu_memory", "".join(lines)), lines
    for title, pasted in zip(lines[::2], lines[1::2], strict=True):
        changes = dict(word.replace("actor_rollout_ref.", "").split("=") for word in pasted.split())
        code, output = dry_run(job | changes)
        layout, traffic = re.search(r"(TP .*): .*; (.*) in the actor's update", title).groups()
        assert code == 0 and "It should fit." in output and output.count(layout) == roles, output
        assert f"actor update: {traffic}" in output
    assert "No layout fits on these devices." in dry_run(job | {"trainer.device_memory_gb": 16})[1]


def test_offloaded_activations_are_counted_on_the_host(dry_run, tmp_path):
    transformers.Qwen2Config(**LARGE, dtype="bfloat16").save_pretrained(tmp_path / "model")
    job = {"trainer.device": "cuda", "trainer.precision": "bf16", "trainer.n_gpus_per_node": 8, "reward.trial_rows": 0}
    job |= {"data.max_response_length": 20000, "algorithm.adv_estimator": "grpo", "model.recomputed_layers": 28}
    outputs = [dry_run(job | {"model.enable_activation_offload": offloads})[1] for offloads in (False, True)]
    kept, left = (float(re.search(r"actor update +([\d.]+) GiB", output)[1]) for output in outputs)
    on_host = float(re.search(r"activations take ([\d.]+) GiB of pinned", outputs[1])[1])
    inputs_of_layers = 27 * 20000 * 3584 * 2 / 2**30
    assert [kept - left, on_host / 8] == pytest.approx([inputs_of_layers] * 2, rel=0.01) and "pinned" not in outputs[0]
    assert "The actor recomputes 28 of 28 layers." in outputs[0]


def test_all_problems_are_reported_at_once(dry_run, tmp_path):
    (tmp_path / "my_reward.py").write_text("def compute_score(extra_info, **others):\n    return extra_info['level']")
    (broken := write_rows(tmp_path / "val.jsonl", 2)).write_text(broken.read_text() + "{oops\n")
    changes = {"data.val_files": broken, "data.train_batch_size": 8, "algorithm.adv_estimator": "absent.py:mine"}
    code, output = dry_run(changes | {"trainer.resume_mode": "resume_path"})
    assert code == 1 and "Traceback (most" not in output.partition("my_reward.py")[0]
    for problem in [
        "val.jsonl, line 3",
        "there are 7 training rows",
        "absent.py",
        "KeyError: 'level'",
        "resume_from_path",
    ]:
        assert problem in output, output


def test_a_reward_that_hangs_is_reported(dry_run, tmp_path):
    (tmp_path / "my_reward.py").write_text("def compute_score(**others):\n    while True: pass")
    code, output = dry_run({"reward.timeout": 0.2, "reward.trial_rows": 1})
    assert code == 1 and "train.jsonl, line 1" in output and "reward.timeout=0.2 s" in output, output


@pytest.mark.parametrize(
    ("recipe", "data", "shape"),
    [("gsm8k_ppo", "gsm8k", SMALL), ("math_grpo_7b", "math", LARGE), ("math_dapo_32b", "math", LARGEST)],
)
def test_a_gpu_recipe_passes_and_fits(recipe, data, shape, dry_run, tmp_path):
    """With its model's shape and made-up rows, so that nothing is downloaded."""
    transformers.Qwen2Config(**shape, dtype="bfloat16").save_pretrained(tmp_path / "shape")
    row = {"question": "1 + 1?", "answer": "#### 2", "problem": "1 + 1?", "solution": r"$\boxed{2}$"}
    (tmp_path / "raw.jsonl").write_text((json.dumps(row) + "\n") * 600)
    (tmp_path / "other.jsonl").write_text((json.dumps(row).replace("1 + 1", "3 - 1") + "\n") * 600)
    settings = {"trainer.dry_run": True, "model.path": "shape", "model.tokenizer_path": "model"}
    code, output = dry_run(settings, f"--config-name=recipes/{recipe}", base={})
    assert code == 1 and f"python -m trainer.prepare {data}" in output
    prepare(data, tmp_path / "data" / data, train="raw.jsonl", test="other.jsonl")
    code, output = dry_run(settings, f"--config-name=recipes/{recipe}", base={})
    assert code == 0 and "Warning" not in output and "not fit" not in output, output


OF_KNOWN_SIZE = [
    each
    for each in script_parameters(quick="grpo_trainer/run_qwen3_30b_a3b_megatron.sh")
    if each.values[0] is None or (published(each.values[0].settings["model.path"]) and each.id not in NOT_BUILT)
]
NEED_THE_ADVICE = ("sapo_trainer/run_qwen3_30b_a3b_fsdp.sh", "tuning/scaling/run_qwen2_5_32b_megatron.sh")
NEED_THE_ADVICE += tuple(
    f"on_policy_distillation_trainer/run_qwen3_8b_{name}.sh" for name in ("fsdp", "mopd_fsdp", "mopd_veomni")
)
DO_NOT_FIT = {
    "grpo_trainer/run_deepseek_v3_671b_megatron.sh": "The nearest layouts that would: TP 1",
    "grpo_trainer/run_kimi_k2_6_glm5_1_megatron_lite.sh": "No layout fits on these devices.",
}


def at_real_size(script, folder):
    """The settings that give it models without weights, and made-up rows."""
    rows = folder / "rows.jsonl"
    row = {"prompt": [{"role": "user", "content": "row"}], "reward_model": {"ground_truth": "1"}}
    pair = "".join(json.dumps(row | {"data_source": name}) + "\n" for name in ("openai/gsm8k", "hiyouga/geometry3k"))
    rows.write_text(pair * int(script.settings["data.train_batch_size"]))
    settings = {"trainer.dry_run": True, "trainer.device": "cuda", "trainer.logger": "console", "reward.trial_rows": 0}
    settings |= {"data.train_files": rows, "data.val_files": rows} | script.corrections
    if "reward.custom_reward_function.path" in script.settings:
        settings["reward.custom_reward_function.path"] = folder / "my_reward.py"
    for key, name in script.settings.items():
        if key.endswith(("model.path", ".model_path")):
            settings[key] = shutil.copytree(folder / "model", folder / key)
            published(name)[0].save_pretrained(settings[key])
    return settings


@pytest.mark.parametrize("script", OF_KNOWN_SIZE)
def test_a_script_of_verls_at_its_real_size_fits_or_is_told_what_to_change(script, dry_run, tmp_path):
    settings = at_real_size(script, tmp_path)
    code, output = dry_run(settings, *script.overrides, base={})
    if script.name in DO_NOT_FIT:
        assert DO_NOT_FIT[script.name] in output, output
        return
    if script.name in NEED_THE_ADVICE:
        advice = " ".join(re.findall(r"It would take .* with: (.*)", output)).split()
        assert advice, output
        changes = dict(word.replace("actor_rollout_ref.", "").split("=") for word in advice)
        code, output = dry_run(settings | changes, *script.overrides, base={})
    parameters = int(re.search(r"([\d,]+) parameters", output)[1].replace(",", ""))
    assert round(parameters / 1e9) == published(script.settings["model.path"])[1]
    assert code == 0 and "It should fit." in output, output


OF_EXPERTS = ["grpo_trainer/run_qwen3_30b_a3b_megatron.sh", "grpo_trainer/run_qwen3_30b_veomni.sh"]


@pytest.mark.parametrize("nodes", [1, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("script", script_parameters(OF_EXPERTS, quick=OF_EXPERTS[0]))
def test_a_script_for_30b_of_experts_fits_on_8_gpus_and_on_32(script, nodes, dry_run, tmp_path):
    code, output = dry_run(at_real_size(script, tmp_path) | {"trainer.nnodes": nodes}, *script.overrides, base={})
    assert code == 0 and "30,532,122,624 parameters" in output and "It should fit." in output, output
    assert f"{nodes} node(s) x 8 cuda device(s) of 80 GiB" in output


@pytest.mark.parametrize(("limit", "code"), [(41, 0), (40, 1)])
def test_a_served_teacher_needs_one_more_position_than_the_longest_sequence(limit, code, dry_run, tmp_path):
    teacher = "distillation.teacher_models.teacher_model"
    job = {"distillation.enabled": True, f"{teacher}.model_path": tmp_path / "model", "trainer.device": "cuda"}
    job |= {f"{teacher}.inference.name": "vllm", f"{teacher}.inference.max_model_len": limit}
    job |= {"data.max_prompt_length": 32, "data.max_response_length": 8, "rollout.max_model_len": 41}
    result, output = dry_run(job)
    assert result == code and ("but a teacher can read 39" in output) == bool(code), output


def test_a_streamed_optimizer_is_counted_on_the_host(dry_run, tmp_path):
    transformers.Qwen2Config(**LARGE, dtype="bfloat16").save_pretrained(tmp_path / "model")
    job = {"trainer.device": "cuda", "trainer.precision": "bf16", "trainer.n_gpus_per_node": 1, "reward.trial_rows": 0}
    job |= {"algorithm.adv_estimator": "grpo", "model.recomputed_layers": 28}
    outputs = [dry_run(job | {"actor.fsdp_config.optimizer_streaming": streams})[1] for streams in (False, True)]
    kept, left = (float(re.search(r"actor update +([\d.]+) GiB", output)[1]) for output in outputs)
    on_host = float(re.search(r"optimizer takes ([\d.]+) GiB of pinned", outputs[1])[1])
    assert [kept - left, on_host] == pytest.approx([7_615_616_512 * 8 / 2**30] * 2, rel=0.01)
    assert "optimizer_streaming=true" in outputs[0]


def test_a_server_that_scores_is_advised_a_share_that_holds_it(dry_run, tmp_path):
    transformers.Qwen2Config(**LARGEST, dtype="bfloat16").save_pretrained(tmp_path / "judge")
    shutil.copytree(
        tmp_path / "model", tmp_path / "judge", ignore=shutil.ignore_patterns("config.json"), dirs_exist_ok=True
    )
    job = {"trainer.device": "cuda", "trainer.precision": "auto", "reward.trial_rows": 0}
    judge = {"enable": True, "model_path": "judge", "rollout.name": "vllm", "rollout.gpu_memory_utilization": 0.4}
    output = dry_run(job | {f"reward.reward_model.{key}": value for key, value in judge.items()})[1]
    assert "with: reward.reward_model.rollout.gpu_memory_utilization=0.8" in output, output


def test_the_geometry3k_recipe_passes_and_fits(dry_run, tiny_vlm, tmp_path):
    """With the published shape of Qwen2.5-VL-7B, and made-up rows in the form of the Hub's."""
    shape = shutil.copytree(tiny_vlm("qwen2_5_vl"), tmp_path / "shape", ignore=shutil.ignore_patterns("*.safetensors"))
    tiny = transformers.AutoConfig.from_pretrained(shape)
    ids = {name: value for name, value in tiny.to_dict().items() if name.endswith("_token_id")}
    text = LARGE | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}}
    tower = {"hidden_size": 1280, "intermediate_size": 3420, "depth": 32, "num_heads": 16, "out_hidden_size": 3584}
    transformers.Qwen2_5_VLConfig(text_config=text, vision_config=tower, dtype="bfloat16", **ids).save_pretrained(shape)
    for name, count in [("train", 300), ("test", 5)]:
        row = {"images": [{"bytes": encoded(noise(count)), "path": None}], "problem": "<image>Find x.", "answer": "2"}
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row] * count), f"{name}.parquet")
    prepare("geometry3k", tmp_path / "data/geometry3k", train="train.parquet", test="test.parquet")
    settings = {"trainer.dry_run": True, "model.path": "shape"}
    code, output = dry_run(settings, "--config-name=recipes/geometry3k_grpo_7b", base={})
    assert code == 0 and "Warning" not in output and "It should fit." in output, output
    assert "8,292,166,656 parameters" in output and "300 rows have 300 images, of 6 tokens on average" in output
    assert "| <|vision_start|><|image_pad|>[6 times]<|vision_end|>" in output


def test_the_plan_counts_the_host_memory_of_a_checkpoint(dry_run, tmp_path):
    config = json.loads((tmp_path / "model/config.json").read_text())
    config |= LARGE | {"head_dim": 128}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    cluster = {"trainer.device": "cuda", "trainer.nnodes": 2, "trainer.n_gpus_per_node": 8}
    cluster |= {"algorithm.adv_estimator": "grpo"}
    assert "host memory per node" not in dry_run(cluster)[1]
    for copies in ({}, {"actor.fsdp_config.fsdp_size": 8}):
        output = dry_run(cluster | copies | {"trainer.save_freq": 1})[1]
        size = float(re.search(r"takes ([\d.]+) GiB of host memory per node", output)[1])
        assert size == pytest.approx(7.6e9 * 12 / 2 / 2**30, rel=0.01)


def test_a_replica_that_spans_nodes_is_planned_and_one_that_splits_a_head_is_refused(dry_run):
    cluster = {"trainer.device": "cuda", "trainer.nnodes": 8, "trainer.n_gpus_per_node": 2, "rollout.name": "vllm"}
    code, output = dry_run(cluster | {"rollout.tensor_model_parallel_size": 4})
    assert code == 0 and "4 vllm replica(s) of 4 device(s), each on 2 nodes" in output, output
    code, output = dry_run(cluster | {"rollout.tensor_model_parallel_size": 8})
    assert code == 1 and "rollout.tensor_model_parallel_size=8 cannot split the model's 4 attention heads" in output
