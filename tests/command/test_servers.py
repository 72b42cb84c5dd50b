"""Training on real servers, through the real command."""

import re
import sys

import pytest
import torch
import transformers

from tests.support.command import REWARD, read_metrics, run_command, run_warm, toy_settings
from tests.support.models import tiny_config, tiny_tokenizer
from tests.support.quantizing import FP8, MXFP4, save_quantized
from tests.support.served import save_served

ENGINES = ["vllm", "sglang"]
GRPO = {"algorithm.adv_estimator": "grpo", "trainer.total_training_steps": 3}
TINY = {"actor.optim.lr": 1e-2, "rollout.checkpoint_engine.update_weights_bucket_megabytes": 0.1}
SMOL = {"model.path": "HuggingFaceTB/SmolLM2-135M-Instruct", "data.train_batch_size": 2, "actor.optim.lr": 1e-4}

# Runs in the middle of training, when every process of the run is up.
CHECKS_SOCKETS = """
import contextlib, functools, os, psutil

@functools.cache
def listening():
    addresses = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("LOCKSTEP_TEST_RUN") == os.environ["LOCKSTEP_TEST_RUN"]:
                addresses |= {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}
    return addresses

def checked_score(**arguments):
    assert listening() and listening() <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}, listening()
    return compute_score(**arguments)
"""

# Keeps each server's own counters, which are by data-parallel rank.
SAVES_COUNTERS = """
import pathlib, sys, urllib.request
from trainer.main_ppo_sync import main
import ray
from rollout.engines.servers.fleet import Fleet

def close(fleet, close=Fleet.close):
    for index, server in enumerate(fleet.servers):
        url, key = ray.get(server.address.remote())
        request = urllib.request.Request(f"{url}/metrics", headers={"Authorization": f"Bearer {key}"})
        pathlib.Path(f"counters-{index}").write_bytes(urllib.request.urlopen(request).read())
    close(fleet)

Fleet.close = close
sys.exit(main())
"""
# vLLM's Gemma 3 imports this module, which needs torchvision. The CPU environment has none, and text never uses it.
NO_IMAGE_PROCESSOR = """
import sys, types
name = "transformers.models.gemma3.image_processing_gemma3"
sys.modules[name] = module = types.ModuleType(name)
module.Gemma3ImageProcessor = type("Gemma3ImageProcessor", (), {})
"""
# The context of 54 tokens fits only through YaRN, given in the older spelling.
YARN = {
    "model.override_config.max_position_embeddings": 16,
    "model.override_config.rope_scaling.type": "yarn",
    "model.override_config.rope_scaling.factor": 4.0,
}


def train(folder, model, engine, python, settings, **options):
    server = {"rollout.name": engine, "rollout.server_python": python}
    # The KL term makes every row run, so that the mismatch metrics cover them all.
    settings = {**toy_settings(folder, model), **GRPO, "actor.use_kl_loss": True, **server, **settings}
    (folder / "my_reward.py").write_text(REWARD + CHECKS_SOCKETS)
    return run_command(
        folder, {**settings, "reward.custom_reward_function.name": "checked_score", "reward.trial_rows": 0}, **options
    ).output


def assert_servers_followed(folder, steps, gap=1e-3):
    metrics = read_metrics(folder / "run")
    metrics.pop(0, None)  # The validation before training.
    assert list(metrics) == list(range(1, steps + 1))
    for step in metrics.values():
        assert step["rollout_corr/log_ppl_abs_diff"] < gap and step["training/rollout_probs_diff_max"] < gap
    assert metrics[steps]["actor/kl_loss"] > 0.01, "the model should have moved far enough for stale weights to show"


@pytest.mark.engine
@pytest.mark.parametrize("engine", ENGINES)
def test_a_tiny_model_trains(engine, server_python, tiny_model, tmp_path):
    output = train(
        tmp_path,
        tiny_model("served"),
        engine,
        server_python(engine),
        {**TINY, **YARN, "rollout.temperature": 0.7, "actor.fsdp_config.param_offload": True},
    )
    assert_servers_followed(tmp_path, 3)
    assert (tmp_path / f"run/servers/{engine}-0.log").stat().st_size and output.count("After weight sync") == 2


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("parallel", ["replicas", "tensor", "pipeline", "data"])
def test_layouts_on_two_devices(parallel, engine, server_python, tiny_model, tmp_path):
    layout = {} if parallel == "replicas" else {f"rollout.{parallel}{'_model' * (parallel != 'data')}_parallel_size": 2}
    if (engine, parallel) == ("sglang", "pipeline"):  # Its first stage answers before the second has loaded.
        layout["rollout.checkpoint_engine.backend"] = "folder"
    train(
        tmp_path, tiny_model("served"), engine, server_python(engine), {**TINY, **layout, "trainer.n_gpus_per_node": 2}
    )
    assert_servers_followed(tmp_path, 3)
    servers = 2 if parallel == "replicas" or (engine, parallel) == ("sglang", "data") else 1
    assert len(list(tmp_path.glob("run/servers/*.log"))) == servers


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "name", "quantization"),
    [("vllm", "qwen3_moe", FP8), ("sglang", "qwen3_moe", FP8), ("vllm", "gpt_oss", MXFP4)],
    ids=["vllm-fp8", "sglang-fp8", "vllm-mxfp4"],
)
def test_experts_that_are_stored_quantized(engine, name, quantization, server_python, tmp_path):
    """The actor's experts are split, and the server's pool is its own."""
    model, _ = save_quantized(save_served(name, tmp_path / "source"), tmp_path, quantization)
    layout = {"trainer.n_gpus_per_node": 2, "actor.expert_model_parallel_size": 2, "rollout.enable_resource_pool": True}
    train(tmp_path, model, engine, server_python(engine), TINY | layout)
    assert_servers_followed(tmp_path, 3)


@pytest.mark.engine
@pytest.mark.slow
def test_vllm_serves_gated_delta_layers(server_python, tmp_path):
    """Its CPU kernel for them takes only bf16. Experts that a sync garbles give a gap of 0.4."""
    model = save_served("qwen3_next", tmp_path / "model")
    train(tmp_path, model, "vllm", server_python("vllm"), TINY | {"rollout.dtype": "bfloat16"})
    assert_servers_followed(tmp_path, 3, gap=0.03)


@pytest.mark.engine
@pytest.mark.slow
def test_sglang_serves_convolution_layers(server_python, tmp_path):
    """On a CPU it can only interpret their kernel, which is Triton's."""
    model, settings = save_served("lfm2", tmp_path / "model"), TINY | {"rollout.enable_prefix_caching": False}
    train(tmp_path, model, "sglang", server_python("sglang"), settings, TRITON_INTERPRET="1")
    assert_servers_followed(tmp_path, 3, gap=3e-3)


@pytest.mark.engine
@pytest.mark.slow
def test_each_data_parallel_rank_of_two_vllm_servers_serves_its_share(server_python, tiny_model, tmp_path):
    layout = {"trainer.n_gpus_per_node": 4, "rollout.data_parallel_size": 2, "data.train_batch_size": 4}
    settings = {**TINY, **layout, "rollout.disable_log_stats": False}
    train(tmp_path, tiny_model("served"), "vllm", server_python("vllm"), settings, launcher=("-c", SAVES_COUNTERS))
    assert_servers_followed(tmp_path, 3)
    for server in range(2):
        counters = (tmp_path / f"counters-{server}").read_text()
        for rank in range(2):
            served = re.findall(rf'^vllm:request_success_total{{engine="{rank}".* (\S+)$', counters, re.MULTILINE)
            assert sum(map(float, served)) == 2 * 8 + 3 * 3, "two checks of 8, and three steps of one group of 3"


@pytest.mark.engine
@pytest.mark.slow
def test_vllm_serves_the_language_model_of_a_multimodal_checkpoint(server_python, tmp_path):
    text = tiny_config("gemma3", head_dim=32, sliding_window=64, final_logit_softcapping=None)
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text.to_dict(), vision_config={**vision, "image_size": 28, "patch_size": 14}, mm_tokens_per_image=4
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    settings = {**TINY, "model.override_config.text_config.query_pre_attn_scalar": 16}
    site, python = tmp_path / "site", tmp_path / "python"
    site.mkdir()
    (site / "sitecustomize.py").write_text(NO_IMAGE_PROCESSOR)
    python.write_text(f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{site}" exec "{server_python("vllm")}" "$@"\n')
    python.chmod(0o755)
    train(tmp_path, tmp_path / "model", "vllm", python, settings)
    assert_servers_followed(tmp_path, 3)


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_servers_follow_an_adapter(engine, server_python, tiny_model, tmp_path):
    train(tmp_path, tiny_model("served"), engine, server_python(engine), {**TINY, "model.lora_rank": 4})
    assert_servers_followed(tmp_path, 3)


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_smollm2_is_followed_through_three_steps_and_a_resume(engine, server_python, tmp_path):
    settings = {**SMOL, "trainer.save_freq": 3, "trainer.max_actor_ckpt_to_keep": 1}
    train(tmp_path, None, engine, server_python(engine), settings)
    assert_servers_followed(tmp_path, 3)
    resumed = train(tmp_path, None, engine, server_python(engine), {**settings, "trainer.total_training_steps": 4})
    assert "Resumed from" in resumed
    assert_servers_followed(tmp_path, 4)


@pytest.mark.engine
@pytest.mark.slow
def test_healthy_bf16_passes_the_default_check(server_python, tmp_path):
    settings = {**SMOL, "trainer.precision": "bf16", "trainer.total_training_steps": 1}
    output = train(tmp_path, None, "vllm", server_python("vllm"), settings)
    assert all(
        float(gap) > 0.005 for gap in re.search(r"(?s)differ by (\S+)\.\n.*differ by (\S+)\.\n", output).groups()
    )


def test_a_missing_engine_gives_the_install_command(tiny_model, tmp_path):
    settings = {**toy_settings(tmp_path, tiny_model()), "rollout.name": "sglang"}
    run_warm(tmp_path, settings, check=False).assert_refused(sys.executable, "scripts/install_engine sglang")


def test_a_server_that_fails_to_start_gives_the_end_of_its_log(tiny_model, tmp_path):
    broken = tmp_path / "python"
    broken.write_text('#!/bin/sh\n[ "$1" = -c ] && exit 0\nsleep 600 &\necho "no kernel for this GPU"\nexit 3\n')
    broken.chmod(0o755)
    settings = {**toy_settings(tmp_path, tiny_model()), "rollout.name": "vllm", "rollout.server_python": broken}
    run_warm(tmp_path, settings, check=False).assert_refused("exited with code 3", "vllm-0.log:\nno kernel for this")
