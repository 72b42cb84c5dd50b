"""Through the real command, every layout samples the same tokens and makes the same update as one device."""

import pytest
import torch
import transformers

from configs.errors import LockstepError
from tests.support import plain
from tests.support.command import read_lines, read_metrics, read_tensors, run_command, run_warm, toy_settings
from tests.support.inputs import inputs_with
from tests.support.models import tiny_config, tiny_tokenizer
from tests.support.sessions import config_with


def layout(tensor=1, pipeline=1, data=1, context=1):
    sizes = {"tensor_model_parallel_size": tensor, "pipeline_model_parallel_size": pipeline}
    sizes["ulysses_sequence_parallel_size"] = context
    by_role = {f"{role}.{name}": size for role in ("actor", "critic") for name, size in sizes.items()}
    return {**by_role, "trainer.n_gpus_per_node": tensor * pipeline * data * context}


LAYOUTS = {
    "one": layout(),
    "dp2": layout(data=2),
    "tp2": layout(tensor=2),
    "pp2": layout(pipeline=2),
    "tp2-pp2": layout(2, 2),
    "tp2-pp2-dp2": layout(2, 2, 2),
    "cp2": layout(context=2),
    "cp2-dp2": layout(data=2, context=2),
    "tp2-cp2": layout(tensor=2, context=2),
    "pp2-cp2": layout(pipeline=2, context=2),
    "own-pools": {
        "trainer.n_gpus_per_node": 2,
        "actor.pipeline_model_parallel_size": 2,
        "ref.pipeline_model_parallel_size": 1,
        **{f"{role}.enable_resource_pool": True for role in ("critic", "ref", "rollout")},
        "rollout.checkpoint_engine.update_weights_bucket_megabytes": 0.01,
    },
}
PPO = {
    "algorithm.use_kl_in_reward": True,
    "actor.optim.lr": 1e-4,
    "critic.optim.lr": 1e-3,
    "actor.ppo_max_token_len_per_gpu": 45,
    "critic.ppo_max_token_len_per_gpu": 45,
    "trainer.total_training_steps": 2,  # The critic's head starts at zero, so its layers get a gradient only in step 2.
    "trainer.save_freq": 1,
}


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    folders = {}

    def folder_of(model, name):
        if (model, name) not in folders:
            folder = tmp_path_factory.mktemp(name)
            run_warm(folder, {**toy_settings(folder, tiny_model(model)), **PPO, **LAYOUTS[name]})
            folders[model, name] = folder
        return folders[model, name]

    return folder_of


def gradients(folder, role, step):
    def momentum(own_step):
        saved = read_tensors(folder / f"run/global_step_{own_step}/{role}/optimizer")
        return {name: tensor for name, tensor in saved.items() if name.endswith("exp_avg")}

    before = momentum(step - 1) if step > 1 else {}
    return {name: 10 * (tensor - 0.9 * before.get(name, 0)) for name, tensor in momentum(step).items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("llama", "own-pools"),
        *((model, name) for model in ("llama", "qwen3") for name in ("dp2", "tp2", "pp2", "tp2-pp2")),
        ("qwen3", "tp2-pp2-dp2"),
        ("llama", "cp2-dp2"),
        ("qwen3", "pp2-cp2"),
        ("qwen3_5", "tp2-cp2"),
        ("gpt_oss", "cp2"),
    ],
)
def test_ppo_is_the_same_as_on_one_device(model, name, finished):
    assert_same_steps(finished(model, name), finished(model, "one"))


@pytest.mark.slow
def test_a_run_resumes_across_context_and_tensor_parallelism(tiny_model, tmp_path):
    """With a sequence-level loss and replayed top-p sets, which a rank needs whole and in part."""
    settings = {**toy_settings(tmp_path, tiny_model("qwen3")), **PPO, "actor.policy_loss.loss_mode": "gspo"}
    settings |= {"rollout.top_p": 0.9, "rollout.replay_top_p": True, "actor.entropy_coeff": 0.01}
    run_warm(tmp_path, settings | LAYOUTS["cp2-dp2"] | {"trainer.total_training_steps": 1})
    assert "TP 2 x PP 1 x CP 2 x DP 1" in run_warm(tmp_path, settings | LAYOUTS["tp2-cp2"]).output
    (alone := tmp_path / "alone").mkdir()
    run_warm(alone, settings | toy_settings(alone, tiny_model("qwen3")) | PPO | LAYOUTS["one"])
    assert_same_steps(tmp_path, alone)


def assert_same_steps(ours, theirs):
    for step in (1, 2):
        samples = [
            [line["response_ids"] for line in read_lines(each / f"rollouts/{step}.jsonl")] for each in (ours, theirs)
        ]
        assert samples[0] == samples[1]
        our_metrics, their_metrics = (read_metrics(each / "run")[step] for each in (ours, theirs))
        for metric in ("actor/entropy", "actor/pg_loss", "actor/reward_kl_penalty", "critic/vpred_mean"):
            assert our_metrics[metric] == pytest.approx(their_metrics[metric], rel=1e-4, abs=1e-6)
        for role in ("actor", "critic"):
            for metric in (f"{role}/loss", f"{role}/grad_norm"):
                assert our_metrics[metric] == pytest.approx(their_metrics[metric], rel=1e-4, abs=1e-6)
            plain.assert_tensors_agree(gradients(ours, role, step), gradients(theirs, role, step))


@pytest.mark.slow
def test_peak_memory_per_rank_falls_as_the_layout_grows(tmp_path):
    """A Llama of 102M parameters, stored in bf16. `-s` prints the figures. The engine has a pool of its own."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 8, "initializer_range": 0.02}
    transformers.AutoModelForCausalLM.from_config(tiny_config("llama", **sizes), dtype=torch.bfloat16).save_pretrained(
        tmp_path / "model"
    )
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    settings = toy_settings(tmp_path, tmp_path / "model") | {
        "algorithm.adv_estimator": "grpo",
        "data.train_batch_size": 2,
        "data.max_response_length": 4,
        "actor.entropy_coeff": 0.01,
        "rollout.enable_resource_pool": True,
        "rollout.checkpoint_engine.update_weights_bucket_megabytes": 16,
        "trainer.total_training_steps": 2,
        "trainer.save_freq": 1,
    }
    peaks = {}
    for name in ("one", "tp2", "tp2-pp2"):
        sizes = {key: value for key, value in LAYOUTS[name].items() if not key.startswith("critic")}
        run_command(tmp_path, settings | sizes | {"trainer.default_local_dir": tmp_path / name})
        peaks[name] = read_metrics(tmp_path / name)[2]["actor/perf/cpu_memory_used_gb"]
    print(peaks)
    # The first gap is the smaller, because one fp32 CPU device trains without FSDP's copies.
    assert peaks["one"] - peaks["tp2"] > 0.2 and peaks["tp2"] - peaks["tp2-pp2"] > 0.25


def test_a_layout_that_cannot_work_is_refused_before_ray_starts(tiny_model, tmp_path):
    config = config_with(
        {**toy_settings(tmp_path, tiny_model()), "trainer.n_gpus_per_node": 4, "critic.tensor_model_parallel_size": 4}
    )
    with pytest.raises(LockstepError, match=r"critic: tensor_model_parallel_size=4 .* key-value heads"):
        inputs_with(config)
