"""Mixtures of experts through the real command."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support import plain
from tests.support.command import read_lines, read_metrics, read_tensors, run_warm, toy_settings
from tests.support.experts import PlainExperts
from tests.support.models import tiny_config, tiny_tokenizer
from tests.support.quantizing import FP8, MXFP4, save_quantized
from trainer.checkpoints.exports.conversion import convert

GRPO = {"algorithm.adv_estimator": "grpo", "actor.optim.lr": 1e-3, "actor.optim.clip_grad": 1e9}
GRPO |= {"trainer.total_training_steps": 1, "trainer.save_freq": 1}
MEGATRON = "actor.megatron"
TURNS = """
async def agent(episode):
    chat = episode.conversation()
    await chat.reply(stop=["e"], max_tokens=80)
    await chat.reply({"role": "user", "content": "more"}, max_tokens=5)
"""


def train_fast(folder, settings):
    """A fall-back would give the same results, from other code."""
    finished = run_warm(folder, settings)
    assert "The start-up check" not in finished.output and "plain path" not in finished.output
    return finished


def rollouts_of(folder, step=1):
    lines = read_lines(folder / "rollouts" / f"{step}.jsonl")
    advantages = plain.grpo([line["score"] for line in lines], [line["uid"].rsplit("_", 2)[0] for line in lines])
    return [(line["prompt_ids"], line["response_ids"], own) for line, own in zip(lines, advantages, strict=True)]


def momentum_of(folder, step=1, role="actor"):
    saved = read_tensors(folder / f"run/global_step_{step}/{role}/optimizer")
    return {name[6:-8]: tensor for name, tensor in saved.items() if name.endswith(".exp_avg")}


@pytest.mark.extended
def test_a_script_in_verls_spelling_makes_the_plain_update(tiny_model, tmp_path):
    """One of its prompts has no advantage, and counts for the routers' losses all the same."""
    settings = {
        "trainer.n_gpus_per_node": 2,
        f"+{MEGATRON}.expert_model_parallel_size": 2,
        f"+{MEGATRON}.router_replay.mode": "R3",
        f"+{MEGATRON}.override_transformer_config.moe_aux_loss_coeff": 0.1,
        f"+{MEGATRON}.override_transformer_config.moe_z_loss_coeff": 0.01,
    }
    settings = {key.replace("+", "+actor_rollout_ref."): value for key, value in settings.items()}
    output = train_fast(tmp_path, toy_settings(tmp_path, tiny_model("deepseek_v3")) | GRPO | settings).output
    assert "The actor runs as TP 1 x PP 1 x DP 2 with EP 2." in output

    model, rollouts = PlainExperts(tiny_model("deepseek_v3")), rollouts_of(tmp_path)
    losses = torch.cat([-advantage * model.log_probs(prompt, response) for prompt, response, advantage in rollouts])
    (losses.mean() + 0.1 * model.balance_losses().sum() + 0.01 * model.z_losses().sum()).backward()
    plain.assert_tensors_agree({name: 10 * each for name, each in momentum_of(tmp_path).items()}, model.gradients())
    metrics, [loads] = read_metrics(tmp_path / "run")[1], model.loads().values()
    assert metrics["actor/moe_aux_loss"] == pytest.approx(model.balance_losses().mean().item(), rel=1e-4)
    assert metrics["actor/moe/max_vio/layer_1"] == pytest.approx(float(4 * loads.max() / loads.sum() - 1), rel=1e-4)
    assert (metrics["actor/moe/replayed_ratio"], metrics["actor/zero_advantage_rows"]) == (1, 0)


@pytest.mark.parametrize(
    "old_pass",
    [
        pytest.param({}, id="in the first update"),
        pytest.param({"algorithm.use_kl_in_reward": True}, id="of its own", marks=pytest.mark.slow),
        pytest.param({"algorithm.rollout_correction.bypass_mode": True}, id="bypassed", marks=pytest.mark.slow),
    ],
)
def test_r2_holds_later_updates_to_the_routes_of_the_old_weights(old_pass, tiny_model, tmp_path):
    """The first update is large enough to change routes. The second has other prompts, and a second epoch follows."""
    settings = {"actor.router_replay.mode": "R2", "actor.ppo_mini_batch_size": 3, "actor.ppo_epochs": 2}
    settings |= {"actor.optim.lr": 0.02, "actor.skip_zero_advantage": False}
    train_fast(tmp_path, toy_settings(tmp_path, tiny_model("mixtral")) | GRPO | settings | old_pass)

    def momentum(replays):
        model, rollouts = PlainExperts(tiny_model("mixtral")), rollouts_of(tmp_path)
        old = [model.log_probs(prompt, response).detach() for prompt, response, _ in rollouts]
        routes = [torch.stack(layers, 1) for layers in zip(*model.chosen.values(), strict=True)]
        optimizer = torch.optim.AdamW(model.model.parameters(), 0.02, weight_decay=0.01)
        for rows in [range(9), range(9, 15)] * 2:
            losses = []
            for row in rows:
                prompt, response, advantage = rollouts[row]
                new = model.log_probs(prompt, response, routes[row] if replays else None)
                losses.append(plain.policy_losses(new, old[row], torch.tensor(advantage)))
            optimizer.zero_grad()
            torch.cat(losses).mean().backward()
            optimizer.step()
        return {name: optimizer.state[each]["exp_avg"] for name, each in model.model.named_parameters()}

    plain.assert_tensors_agree(momentum_of(tmp_path), momentum(replays=True), 5e-3)
    with pytest.raises(AssertionError):
        plain.assert_tensors_agree(momentum_of(tmp_path), momentum(replays=False), 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("own_pool", [False, True])
def test_r3_follows_sessions_through_stop_strings_and_turns(own_pool, tiny_model, tmp_path):
    """In fp32 the engine's routes are the actor's own, so one in the wrong place would show as a gap."""
    (tmp_path / "agent.py").write_text(TURNS)
    (tmp_path / "agents.yaml").write_text(f"- name: turns\n  _target_: {tmp_path}/agent.agent\n")
    settings = {"rollout.agent.agent_loop_config_path": tmp_path / "agents.yaml", "data.max_response_length": 120}
    settings |= {"rollout.agent.default_agent_loop": "turns", "rollout.ignore_eos": True}
    settings |= {"actor.router_replay.mode": "R3", "rollout.enable_resource_pool": own_pool}
    train_fast(tmp_path, toy_settings(tmp_path, tiny_model("qwen3_5_moe")) | GRPO | settings)
    metrics = read_metrics(tmp_path / "run")[1]
    assert metrics["actor/moe/replayed_ratio"] == 1 and metrics["training/rollout_probs_diff_max"] < 1e-4


@pytest.mark.slow
def test_r3_narrows_the_gap_between_engine_and_trainer_in_bf16(tmp_path):
    sizes = {"hidden_size": 128, "num_hidden_layers": 8, "num_local_experts": 32, "num_experts_per_tok": 4}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config("mixtral", initializer_range=0.1, **sizes))
    model.save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    gaps = {}
    for mode in ("disabled", "R3"):
        (folder := tmp_path / mode).mkdir()
        settings = {"trainer.precision": "bf16", "actor.router_replay.mode": mode, "actor.skip_zero_advantage": False}
        settings |= {"data.max_response_length": 128, "rollout.ignore_eos": True, "rollout.n": 8}
        train_fast(folder, toy_settings(folder, tmp_path / "model") | GRPO | settings)
        metrics = read_metrics(folder / "run")[1]
        gaps[mode] = {name: value for name, value in metrics.items() if "k3_kl" in name or "probs_diff" in name}
    print(json.dumps(gaps, indent=1))
    assert 0 < gaps["R3"]["rollout_corr/k3_kl"] < 0.5 * gaps["disabled"]["rollout_corr/k3_kl"]


@pytest.mark.slow
def test_ppo_resumes_under_other_layouts_as_one_device_would_go_on(tiny_model, tmp_path):
    def train(folder, steps, devices=1, **sizes):
        folder.mkdir(exist_ok=True)
        settings = GRPO | {"algorithm.adv_estimator": "gae", "trainer.total_training_steps": steps}
        settings |= {"actor.use_kl_loss": True, "critic.moe_aux_loss_coeff": 0.1, "trainer.n_gpus_per_node": devices}
        settings |= {"critic.model.freeze_moe_router": True, "actor.router_replay.mode": "R3"}
        for role in ("actor", "critic"):
            settings |= {f"{role}.{kind}_model_parallel_size": size for kind, size in sizes.items()}
        train_fast(folder, toy_settings(folder, tiny_model("mixtral")) | settings)

    train(tmp_path / "one", 3)
    train(tmp_path / "many", 1, 4, expert=4)
    train(tmp_path / "many", 2, 4, expert=2, tensor=2, pipeline=2)
    train(tmp_path / "many", 3)
    for role in ("actor", "critic"):
        plain.assert_tensors_agree(
            momentum_of(tmp_path / "many", 3, role), momentum_of(tmp_path / "one", 3, role), 2e-3
        )
    ours, theirs = (read_metrics(tmp_path / name / "run") for name in ("many", "one"))
    for step in (1, 2):
        for name in ("actor/grad_norm", "critic/grad_norm", "critic/moe_aux_loss", "critic/moe/max_vio/avg"):
            assert ours[step][name] == pytest.approx(theirs[step][name], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{}, {"model.lora_rank": 2}], ids=["whole", "adapter"])
@pytest.mark.parametrize(("name", "quantization"), [("gpt_oss", MXFP4), ("deepseek_v3", FP8)], ids=["mxfp4", "fp8"])
def test_a_model_as_published_trains_and_exports_as_its_plain_copy_does(name, quantization, lora, tmp_path):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(name, intermediate_size=64))
    model.save_pretrained(tmp_path / "source")
    tiny_tokenizer().save_pretrained(tmp_path / "source")
    exports = []
    for source in save_quantized(tmp_path / "source", tmp_path, quantization):
        (folder := tmp_path / f"of_{source.name}").mkdir()
        settings = {"trainer.n_gpus_per_node": 2, "actor.expert_model_parallel_size": 2, **lora}
        train_fast(folder, toy_settings(folder, source) | GRPO | settings)
        convert(folder / "run", "actor", folder / "export", "bfloat16", None, False)
        config = json.loads((folder / "export/config.json").read_text())
        assert "quantization_config" not in config and config["dtype"] == "bfloat16"
        exports.append(load_file(folder / "export/model.safetensors"))
    torch.testing.assert_close(*exports, atol=0, rtol=0)
    assert exports[0].keys() == load_file(tmp_path / "plain/model.safetensors").keys()


R3 = {"actor.router_replay.mode": "R3"}
ON_GPUS = {"trainer.device": "cuda", "trainer.n_gpus_per_node": 8, "trainer.dry_run": True}
VLLM, SGLANG = ({"rollout.name": name} for name in ("vllm", "sglang"))


@pytest.mark.parametrize(
    ("name", "settings", "messages"),
    [
        (
            "mixtral",
            ON_GPUS | {"actor.expert_model_parallel_size": 8},
            ["4 experts do not divide by 8", "DP 8 with EP 4"],
        ),
        ("mixtral", {"actor.expert_model_parallel_size": 2}, ["2 does not divide the 1 device(s) of a stage", "DP 1."]),
        ("llama", {"trainer.n_gpus_per_node": 2, "actor.expert_model_parallel_size": 2}, ["the model has no experts"]),
        (
            "llama",
            R3 | {"model.freeze_moe_router": True, "critic.moe_z_loss_coeff": 0.1},
            ["router_replay.mode is set, but", "freeze_moe_router is set, but", "critic.moe_z_loss_coeff is set, but"],
        ),
        ("mixtral", R3 | VLLM, ["vllm records none on a CPU", "rollout.name=embedded"]),
        (
            "mixtral",
            VLLM
            | {
                "trainer.n_gpus_per_node": 2,
                "rollout.tensor_model_parallel_size": 2,
                "rollout.expert_parallel_size": 2,
                "trainer.dry_run": True,
            },
            ["expert_parallel_size must be 1 on a CPU"],
        ),
        ("mixtral", R3 | SGLANG | {"trainer.dry_run": True}, ["sglang records none on a CPU", "mode=R2"]),
        (
            "mixtral",
            R3 | VLLM | ON_GPUS | {"rollout.pipeline_model_parallel_size": 2, "rollout.enable_prefix_caching": False},
            ["pipeline_model_parallel_size=1 tensor_model_parallel_size=2", "enable_prefix_caching=true"],
        ),
        (
            "mixtral",
            VLLM | ON_GPUS | {"rollout.expert_parallel_size": 8, "rollout.tensor_model_parallel_size": 8},
            ["4 experts do not divide by 8", "expert_parallel_size=4 tensor_model_parallel_size=4"],
        ),
        ("mixtral", VLLM | ON_GPUS | {"rollout.expert_parallel_size": 2}, ["Set it to 1"]),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_load(name, settings, messages, tmp_path):
    """The model's folder has none."""
    tiny_config(name).save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    run_warm(tmp_path, toy_settings(tmp_path, tmp_path / "model") | settings, check=False).assert_refused(*messages)
