"""Every layout on four ranks against the plain model: passes, gradients, weights, checkpoints and exports."""

import re
import threading

import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel

from configs.errors import LockstepError
from configs.replicas import PoolShape
from configs.schema import Layout
from tests.support import plain, ranks
from tests.support.command import read_tensors
from tests.support.in_process import build_actor, start_roles
from tests.support.models import ARCHITECTURES, bring_out_hidden_parts, load_plain, tiny_config
from tests.support.objectives import policy_sum, value_sum
from tests.support.saving import save_role
from tests.support.sessions import config_with
from workers.cluster.pools import at_once
from workers.parallel.layout_check import check_layout
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import LOG_PROBS, VALUES
from workers.training import export

RNG = np.random.default_rng(0)
PROMPTS = [[2, *range(9, 12 + row // 3 * 2)] for row in range(9)]
RESPONSES = [RNG.integers(5, 40, size).tolist() for size in (9, 3, 1, 5, 7, 2, 12, 4, 6)]
BATCH = TokenBatch.of(PROMPTS, RESPONSES, [[1] * len(each) for each in RESPONSES], [row // 3 for row in range(9)])
PADDED, ROWS, TARGETS = plain.Padded.of(PROMPTS, RESPONSES), np.arange(9), np.linspace(-1, 2, BATCH.num_actions)
# TP, PP, fsdp_size, EP and CP.
CASES = [
    ("llama", (2, 1, -1)),
    ("llama", (1, 2, -1)),
    ("llama", (1, 4, -1)),
    ("llama", (2, 2, -1)),
    ("llama", (1, 1, 2)),
    ("qwen3", (2, 1, -1)),
    ("qwen3", (2, 1, 1)),
    ("qwen3", (2, 2, -1)),
    ("qwen2", (2, 2, -1)),
    ("gemma3", (2, 2, -1)),
    ("gemma2", (2, 2, -1)),
    ("granite", (2, 2, -1)),
    ("mixtral", (2, 2, -1)),
    ("phi", (2, 1, -1)),
    ("gpt_oss", (1, 2, -1)),
    ("deepseek_v3", (1, 2, -1)),
    ("glm4_moe", (2, 2, -1)),
    ("qwen3_next", (2, 2, -1)),
    ("qwen3_5", (2, 2, -1)),
    ("qwen3_5_moe", (2, 2, -1)),
    ("nemotron_h", (2, 1, -1)),
    ("lfm2", (2, 1, -1)),
    ("mixtral", (1, 1, -1, 2)),
    ("mixtral", (1, 1, -1, 4)),
    ("mixtral", (1, 1, 1, 2)),
    ("mixtral", (1, 1, 2, 4)),
    ("mixtral", (2, 1, -1, 2)),
    ("gpt_oss", (1, 2, -1, 2)),
    ("deepseek_v3", (1, 2, -1, 2)),
    ("glm4_moe", (2, 2, -1, 2)),
    ("qwen3_moe", (2, 2, -1, 2)),
    ("qwen3_moe", (1, 1, -1, 2)),  # Each rank has three of its six experts, which two shards do not divide.
    ("qwen3_next", (2, 2, -1, 2)),
    ("qwen3_5_moe", (2, 2, -1, 2)),
    ("nemotron_h", (2, 1, -1, 4)),
    ("lfm2_moe", (1, 1, -1, 2)),
    ("phi3", (2, 1, -1)),
    ("olmo2", (2, 1, -1, 1, 2)),
    ("llama", (1, 1, -1, 1, 2)),
    ("llama", (1, 1, 2, 1, 4)),  # Two ranks read each key head.
    ("llama", (1, 2, -1, 1, 2)),
    ("qwen2", (2, 1, -1, 1, 2)),
    ("gpt2", (1, 1, -1, 1, 2)),
    ("gemma2", (1, 1, -1, 1, 4)),
    ("gpt_oss", (1, 1, -1, 2, 4)),
    ("gpt_oss", (1, 2, -1, 2, 2)),
    ("deepseek_v3", (1, 1, -1, 4, 2)),
    ("qwen3_moe", (2, 1, -1, 2, 2)),
    ("qwen3_5", (1, 1, -1, 1, 4)),
    ("qwen3_next", (2, 1, -1, 2, 2)),
    ("nemotron_h", (1, 1, -1, 1, 4)),
    ("nemotron_h", (2, 1, -1, 1, 2)),
    ("lfm2", (2, 1, -1, 1, 2)),
]
QUICK = [("llama", (1, 1, 2)), ("qwen3", (2, 2, -1)), ("qwen3_moe", (1, 1, -1, 2)), ("qwen3_next", (2, 1, -1, 2, 2))]
QUICK += [("llama", (2, 2, -1))]

# Phi's plan leaves out the norms of its heads. The other two gather whole projections.
OTHERS = {"phi": {"qk_layernorm": True}, "phi3": {}, "olmo2": {"attention_bias": True}}


@pytest.fixture(scope="module")
def pool(cpu_pool):
    return cpu_pool(4)


def saved_model(name, folder, kind=transformers.AutoModelForCausalLM, **changes):
    """Five layers, so that stages differ in size, and stored in bf16, as most models are."""
    tiny = "qwen2" if name in OTHERS else name
    if kinds := ARCHITECTURES[tiny][1].get("layer_types"):
        changes["layer_types"] = (kinds * 3)[:5]
    config = tiny_config(tiny, num_hidden_layers=5, **changes)
    if name in OTHERS:
        sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
        sizes = {size: getattr(config, size) for size in (*sizes, "pad_token_id", "eos_token_id")}
        config = transformers.AutoConfig.for_model(name, **sizes, **OTHERS[name])
    torch.manual_seed(0)
    model = kind.from_config(config)
    for parameter in model.parameters():  # Biases and norms start out flat.
        parameter.data += 0.05 * torch.randn_like(parameter)
    bring_out_hidden_parts(model)
    model.bfloat16().save_pretrained(folder)
    return folder


def start(pool, folder, layout, **settings):
    for role, sharding in [("actor", "fsdp_config"), ("critic", "fsdp")]:
        names = ["tensor_model_parallel_size", "pipeline_model_parallel_size", f"{sharding}.fsdp_size"]
        names += ["expert_model_parallel_size", "ulysses_sequence_parallel_size"]
        settings |= {f"{role}.{name}": size for name, size in zip(names, Layout(*layout), strict=True)}
        settings |= {f"{role}.ppo_max_token_len_per_gpu": 18 // Layout(*layout).context, f"{role}.optim.clip_grad": 1e9}
    config = config_with({"model.path": folder, "algorithm.adv_estimator": "grpo", **settings})
    return config, start_roles(config, pool)


def update_actor(config, roles, rows=ROWS):
    batch, objective = policy_sum(BATCH, config.actor_rollout_ref.actor, TARGETS)
    return roles.actor.update(batch, rows, objective, 1e-2)


def assert_gradients(role, result, model, prefix, folder):
    save_role(role, folder, export_weights=True)
    saved, expected = read_tensors(folder / "optimizer"), {name: each.grad for name, each in model.named_parameters()}
    plain.assert_tensors_agree({name: saved[f"{prefix}{name}.exp_avg"] * 10 for name in expected}, expected)
    assert result.metrics["grad_norm"] == pytest.approx(
        torch.nn.utils.get_total_norm(expected.values()).item(), rel=1e-4
    )


@pytest.mark.parametrize(
    ("name", "layout"), [pytest.param(*case, marks=[pytest.mark.slow] * (case not in QUICK)) for case in CASES], ids=str
)
def test_the_actor_and_the_reference(name, layout, pool, tmp_path):
    folder = saved_model(name, tmp_path / "model")
    config, roles = start(pool, folder, layout, **{"algorithm.use_kl_in_reward": True})
    model, limits = load_plain(folder), config.actor_rollout_ref.ref.pass_limits
    log_probs = plain.log_probs_and_entropy(model, PADDED)[0][PADDED.mask > 0]
    (-log_probs * torch.tensor(TARGETS)).sum().backward()
    assert roles.actor.fast_paths.packing
    np.testing.assert_allclose(roles.reference.output(LOG_PROBS, BATCH, limits), log_probs.detach(), atol=1e-4)
    assert_gradients(roles.actor, update_actor(config, roles), model, "model.", tmp_path / "saved")

    exported = load_plain(tmp_path / "saved/huggingface")
    trained = plain.log_probs_and_entropy(exported, PADDED)[0][PADDED.mask > 0].detach()
    np.testing.assert_allclose(roles.actor.output(LOG_PROBS, BATCH, limits), trained, atol=1e-4)
    assert (trained - log_probs).abs().max() > 0.1
    stored_buffers = {name: buffer for name, buffer in exported.named_buffers() if name in exported.state_dict()}
    for weights in roles.actor.shards.call(ranks.weights):
        torch.testing.assert_close(weights, dict(exported.named_parameters()) | stored_buffers, atol=0, rtol=0)


@pytest.mark.slow
def test_padded_batches_pass_through_stages_and_split_layers(pool, tmp_path):
    folder = saved_model("qwen3", tmp_path / "model")
    config, roles = start(pool, folder, (2, 2, -1), **{"model.use_remove_padding": False})
    model = load_plain(folder)
    (-plain.log_probs_and_entropy(model, PADDED)[0][PADDED.mask > 0] * torch.tensor(TARGETS)).sum().backward()
    assert roles.actor.fast_paths.pads_passes
    assert_gradients(roles.actor, update_actor(config, roles), model, "model.", tmp_path / "saved")


@pytest.mark.parametrize(
    "layout",
    [(2, 2, -1), *(pytest.param(each, marks=pytest.mark.slow) for each in [(1, 4, -1), (2, 1, -1, 1, 2)])],
    ids=str,
)
def test_the_critic(layout, pool, tmp_path):
    kind = transformers.AutoModelForTokenClassification
    folder = saved_model("qwen3", tmp_path / "critic", kind, num_labels=1)
    settings = {"critic.enable": True, "critic.model.path": folder, "critic.cliprange_value": 1e9}
    config, roles = start(pool, saved_model("qwen3", tmp_path / "model"), layout, **settings)
    model = load_plain(folder, kind)
    ((plain.values_of(model, PADDED)[PADDED.mask > 0] - torch.tensor(TARGETS)).square().sum() / 2).backward()
    batch, objective = value_sum(BATCH, config.critic, TARGETS, TARGETS)
    assert_gradients(roles.critic, roles.critic.update(batch, ROWS, objective, 1e-2), model, "", tmp_path / "saved")
    trained = plain.values_of(load_plain(tmp_path / "saved/huggingface", kind), PADDED)[PADDED.mask > 0].detach()
    np.testing.assert_allclose(roles.critic.output(VALUES, BATCH, config.critic.pass_limits), trained, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "layout", "layers"),
    [
        ("qwen3", (2, 2, -1), "all-linear"),
        ("qwen3", (1, 2, -1), r"'.*\.4\..*_proj'"),
        ("mixtral", (2, 2, -1), "all-linear"),
        ("mixtral", (1, 1, -1), "all-linear"),
        ("mixtral", (1, 1, -1, 2), "all-linear"),
        ("mixtral", (2, 2, -1, 2), "all-linear"),
        ("qwen3_5", (2, 1, -1, 1, 2), "all-linear"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_an_adapter(name, layout, layers, pool, tmp_path):
    """In the second case the first stage has nothing to train."""
    folder, lora = saved_model(name, tmp_path / "model"), {"model.lora_rank": 4, "model.target_modules": layers}
    config, roles = start(pool, folder, layout, **lora, **{"algorithm.use_kl_in_reward": True})
    update_actor(config, roles)  # Only after it does the first matrix have a gradient.
    save_role(roles.actor, tmp_path / "first", export_weights=True)
    model = PeftModel.from_pretrained(load_plain(folder), tmp_path / "first/lora_adapter", is_trainable=True).eval()
    log_probs = plain.log_probs_and_entropy(model, PADDED)[0][PADDED.mask > 0]
    (-log_probs * torch.tensor(TARGETS)).sum().backward()
    base, merged = (
        plain.log_probs_and_entropy(load_plain(each), PADDED)[0][PADDED.mask > 0].detach()
        for each in (folder, tmp_path / "first/huggingface")
    )
    limits = config.actor_rollout_ref.ref.pass_limits
    assert roles.reference.shards is roles.actor.shards and (merged - base).abs().max() > 0.1
    np.testing.assert_allclose(roles.reference.output(LOG_PROBS, BATCH, limits), base, atol=1e-4)
    for each in (roles.actor.output(LOG_PROBS, BATCH, limits), merged):
        np.testing.assert_allclose(each, log_probs.detach(), atol=1e-4)

    update_actor(config, roles)
    save_role(roles.actor, tmp_path / "second", export_weights=False)
    first, second = (read_tensors(tmp_path / each / "optimizer") for each in ("first", "second"))
    expected = {}
    for key, parameter in model.named_parameters():
        if parameter.requires_grad:  # peft wraps the experts twice.
            key = re.sub(r"experts\.base_layer\.(lora_.)\.default", r"experts.\1.gate_up_proj", key[11:])
            key = re.sub(r"experts\.(lora_.)\.default", r"experts.\1.down_proj", key)
            expected[f"{key}.exp_avg"] = parameter.grad
    plain.assert_tensors_agree({name: (second[name] - 0.9 * first[name]) * 10 for name in expected}, expected)
    assert len(second) == 3 * len(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("llama", [(2, 2, -1), (1, 4, -1), (2, 1, -1, 1, 2), (1, 2, 1), (1, 1, -1, 1, 4)]),
        ("qwen3_moe", [(1, 1, -1, 2), (2, 2, -1, 2), (2, 1, -1), (2, 1, 1, 2), (1, 1, -1, 2)]),
    ],
)
def test_a_checkpoint_goes_on_in_any_other_layout(name, layouts, pool, tmp_path):
    """Steps of one row have fewer micro-batches than stages, and leave data-parallel ranks without work."""
    folder, steps = saved_model(name, tmp_path / "model"), [ROWS, ROWS[:1], ROWS[3:], ROWS[6:7], ROWS[:5]]
    config, roles = start(pool, folder, (1, 1, -1))
    for rows in steps:
        update_actor(config, roles, rows)
    save_role(roles.actor, tmp_path / "straight", export_weights=False)
    for step, layout in enumerate(layouts):
        config, roles = start(pool, folder, layout)
        if step:
            roles.actor.load(tmp_path / str(step - 1), ["model", "optimizer"])
        update_actor(config, roles, steps[step])
        save_role(roles.actor, tmp_path / str(step), export_weights=False)
    for content in ("model", "optimizer"):
        plain.assert_tensors_agree(
            read_tensors(tmp_path / "4" / content), read_tensors(tmp_path / "straight" / content), 2e-3
        )


def test_no_rank_queues_a_gather_while_rank_0_writes_an_export(pool, tmp_path):
    """On a GPU it would count against NCCL's time limit for as long as the writing takes."""
    _, roles = start(pool, saved_model("llama", tmp_path / "model"), (1, 1, -1))
    ahead = roles.actor.shards.call(ranks.gathers_ahead_of_the_writer, tmp_path)[0]
    assert len(ahead) > 3 and set(ahead) == {0}


@pytest.mark.parametrize(
    ("name", "layout", "settings", "tolerance"),
    [
        ("qwen3", (2, 1, -1), {"keep_gathered": True, "reduce_once": True}, 1e-4),
        pytest.param("llama", (1, 2, -1), {"keep_gathered": True, "reduce_once": True}, 1e-4, marks=pytest.mark.slow),
        pytest.param("llama", (1, 1, 2), {"reduce_once": True}, 1e-4, marks=pytest.mark.slow),
        pytest.param("mixtral", (1, 1, -1, 2, 2), {"keep_gathered": True}, 1e-4, marks=pytest.mark.slow),
        pytest.param("mixtral", (1, 1, -1, 2, 2), {"reduce_once": True}, 1e-4, marks=pytest.mark.slow),
        pytest.param("llama", (2, 1, -1), {"reduce_dtype": "bf16"}, 1e-2, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_less_traffic_gives_the_same_gradients_and_leaves_no_stale_weights(
    name, layout, settings, tolerance, pool, tmp_path
):
    folder = saved_model(name, tmp_path / "model")
    config, roles = start(pool, folder, layout, **{f"actor.fsdp_config.{key}": settings[key] for key in settings})
    model, limits = load_plain(folder), config.actor_rollout_ref.actor.pass_limits
    (-plain.log_probs_and_entropy(model, PADDED)[0][PADDED.mask > 0] * torch.tensor(TARGETS)).sum().backward()
    roles.actor.output(LOG_PROBS, BATCH, limits)
    update_actor(config, roles)
    save_role(roles.actor, tmp_path / "saved", export_weights=True)
    expected = {name: each.grad for name, each in model.named_parameters()}
    saved = read_tensors(tmp_path / "saved/optimizer")
    plain.assert_tensors_agree({name: saved[f"model.{name}.exp_avg"] * 10 for name in expected}, expected, tolerance)
    trained = plain.log_probs_and_entropy(load_plain(tmp_path / "saved/huggingface"), PADDED)[0][PADDED.mask > 0]
    np.testing.assert_allclose(roles.actor.output(LOG_PROBS, BATCH, limits), trained.detach(), atol=1e-4)


@pytest.mark.parametrize("layout", [(1, 1, -1, 1, 4), pytest.param((2, 1, -1, 1, 2), marks=pytest.mark.slow)], ids=str)
def test_an_odd_length_and_ranks_that_hold_no_action(layout, pool, tmp_path):
    """Of 13 tokens, the first two ranks hold only the prompt. The last has mostly filler, and none of 3 actions."""
    prompts, responses = [list(range(5, 16))], [[20, 21, 22]]
    folder = saved_model("llama", tmp_path / "model")
    config, roles = start(pool, folder, layout)
    model, padded = load_plain(folder), plain.Padded.of(prompts, responses)
    (-plain.log_probs_and_entropy(model, padded)[0][padded.mask > 0] * torch.tensor(TARGETS[:3])).sum().backward()
    roles.actor.shards.call(ranks.note_work)
    one = TokenBatch.of(prompts, responses, [[1, 1, 1]], [0])
    batch, objective = policy_sum(one, config.actor_rollout_ref.actor, TARGETS[:3])
    assert_gradients(
        roles.actor, roles.actor.update(batch, ROWS[:1], objective, 0), model, "model.", tmp_path / "saved"
    )
    assert roles.actor.shards.call(lambda shard: shard.work) == [(4, 1), (4, 1), (4, 1), (4, 0)]


@pytest.mark.parametrize(
    ("name", "layout", "pool_shape", "message"),
    [
        ("llama", (4, 1), (1, 4), "2 key-value heads do not divide by 4.*would: TP 2 x PP 1 x DP 2, "),
        ("llama", (1, 4), (1, 4), "4 stages are more than the model's 2 layers.*would: TP 1 x PP 2 x DP 2"),
        ("llama", (2, 2), (1, 2), r"2 x 2 = 4 does not divide the pool's 2 device.*TP 1 x PP 2 x DP 1, TP 2 x PP 1"),
        ("llama", (2, 1, 3), (1, 8), "fsdp_size=3 does not divide DP = 8 / 2 = 4. Use 1, 2, 4 or -1"),
        ("llama", (2, 1), (2, 3), "groups of 2 would span nodes of 3"),
        ("gpt2", (2, 2), (1, 4), "no tensor-parallel plan for gpt2; .* no pipeline plan.*would: TP 1 x PP 1 x DP 4.$"),
        ("gpt_oss", (2, 1), (1, 2), "plan for gpt_oss.*would: TP 1 x PP "),
        ("deepseek_v3", (2, 1), (1, 2), "plan for deepseek_v3.*would: TP 1 x PP "),
        ("nemotron_h", (1, 2), (1, 2), "no pipeline plan for nemotron_h"),
        ("qwen3_moe", (1, 1, -1, 4), (1, 4), "6 experts do not divide by 4.*would: TP 1 x PP 1 x DP 4 with EP 2"),
        ("mixtral", (1, 2, -1, 4), (1, 4), "4 does not divide the 2 device.s. of a stage.*would: .* DP 4 with EP 4"),
        ("lfm2", (1, 2), (1, 2), "no pipeline plan for lfm2"),
        ("llama", (1, 1, -1, 1, 3), (1, 6), "4 attention heads do not divide by 3.*would: TP 1 x PP 1 x CP 2 x DP 3"),
        ("llama", (2, 1, -1, 1, 4), (1, 8), "4 attention heads do not divide by TP x CP = 8"),
        ("llama", (1, 1, -1, 1, 4), (1, 2), "1 x 1 x 4 = 4 does not divide the pool's 2 device"),
        ("qwen3_5", (1, 1, -1, 1, 8), (1, 8), "4 recurrent heads do not divide by 8"),
        ("jamba", (1, 1, -1, 1, 2), (1, 2), "layers need a whole sequence on one device"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_the_nearest_that_would(name, layout, pool_shape, message):
    with pytest.raises(LockstepError, match=f"(?s){message}"):
        check_layout(Layout(*layout), "critic", tiny_config(name), PoolShape(*pool_shape, "trainer"))
    check_layout(Layout(2, 1), "critic", tiny_config("llama"), PoolShape(2, 1, "trainer"))  # There it must span nodes.


@pytest.mark.parametrize("stored", [torch.float32, torch.float16])
def test_weights_are_never_rounded_to_the_dtype_that_a_config_claims(stored, device, tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config("gemma3")).to(stored)
    model.save_pretrained(tmp_path)
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained(tmp_path)
    actor = build_actor(device, config_with({"model.path": tmp_path}))
    expected = {name: each.detach().float() for name, each in model.named_parameters()}
    torch.testing.assert_close(ranks.weights(actor), expected, atol=0, rtol=0)


def test_a_large_export_is_written_in_several_files(tiny_model, device, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "FILE_BYTES", 20_000)
    export.export_model(build_actor(device, config_with({"model.path": tiny_model("mixtral")})), tmp_path, True)
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 3 and not list(tmp_path.glob("*.part"))
    torch.testing.assert_close(
        load_plain(tmp_path).state_dict(), load_plain(tiny_model("mixtral")).state_dict(), atol=0, rtol=0
    )


def test_pools_work_at_the_same_time_and_one_pools_jobs_in_order():
    meeting, order = threading.Barrier(2), []
    jobs = [
        ("a", lambda: order.append(1)),
        ("b", lambda: meeting.wait(60)),
        ("a", lambda: (meeting.wait(60), order.append(2))),
    ]
    assert len(at_once(jobs)) == 3 and order == [1, 2]
    with pytest.raises(ZeroDivisionError):
        at_once([("a", lambda: meeting.wait(60)), ("b", lambda: 1 / 0)])
    meeting.abort()
