"""Routing replay, router losses and loads, against plain code. Layouts must change none of them."""

import dataclasses
import random

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from configs.schema import CorrectionConfig
from tests.support import plain, ranks
from tests.support.command import read_tensors
from tests.support.experts import PlainExperts
from tests.support.in_process import build_actor, start_roles
from tests.support.models import tiny_config
from tests.support.objectives import policy_sum, update_in_one_pass
from tests.support.saving import save_role
from tests.support.sessions import config_with
from tests.support.tracing import Recording, decode_as_on_cuda
from trainer.learning.plan import actor_objective_of
from trainer.learning.router_metrics import load_metrics, replay_metrics
from workers.checks.decoder import check_decoder
from workers.decoding.requests import Request, Sampling
from workers.decoding.weights import ActorReplica
from workers.model.experts.routing import Routers, Routing
from workers.model.family import family_of
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import ADVANTAGES, LOG_PROBS
from workers.tokens.routes import ROUTES, ExpertSizes, loads_of, with_agreed_routes
from workers.training.router_losses import BalanceLoss, ZLoss
from workers.training.router_passes import RouterTask

FAMILIES = [
    "mixtral",
    "qwen3_moe",
    "gpt_oss",
    "deepseek_v3",
    "glm4_moe",
    "qwen3_next",
    "qwen3_5_moe",
    "nemotron_h",
    "lfm2_moe",
]
RNG = np.random.default_rng(0)
PROMPTS = [[2, 7, *range(9 + row // 3, 12 + row // 3 * 2)] for row in range(9)]
RESPONSES = [RNG.integers(5, 40, size).tolist() for size in (9, 3, 1, 5, 7, 2, 12, 4, 6)]
BATCH = TokenBatch.of(PROMPTS, RESPONSES, [[1] * len(each) for each in RESPONSES], [row // 3 for row in range(9)])
ROWS, TARGETS = np.arange(9), np.linspace(-1, 2, BATCH.num_actions)
LOSSES = {"actor.moe_aux_loss_coeff": 3.0, "actor.moe_z_loss_coeff": 0.5}


def made_up_routes(sizes, blank_share=0.0):
    """For each sequence. They follow from the tokens so far, so shared ones agree. The last expert is idle."""
    by_sequence = []
    for prompt, response in zip(PROMPTS, RESPONSES, strict=True):
        tokens = prompt + response
        routes = sizes.blank_routes(len(tokens))
        for place in range(len(tokens) - 1):
            draws = random.Random(str(tokens[: place + 1]))
            if draws.random() >= blank_share:
                routes[place] = [draws.sample(range(sizes.experts - 1), sizes.chosen) for _ in range(sizes.depth)]
        by_sequence.append(routes)
    return by_sequence


def plain_update(folder, routes=None, balance=0.0, z=0.0):
    model = PlainExperts(folder)
    log_probs = torch.cat(list(map(model.log_probs, PROMPTS, RESPONSES, routes or [None] * 9)))
    of_routers = balance * model.balance_losses().sum() + z * model.z_losses().sum()
    ((-log_probs * torch.tensor(TARGETS)).sum() + of_routers).backward()
    return model, log_probs.detach(), of_routers.item()


def update(config, actor, batch=BATCH, **options):
    own = dataclasses.replace(config.actor_rollout_ref.actor, loss_agg_mode="token-sum")
    objective = actor_objective_of(own, CorrectionConfig())
    return actor.update(batch.with_columns({ADVANTAGES: TARGETS}), ROWS, objective, 1e-2, **options)


def start(pool, folder, settings):
    common = {"model.path": folder, "algorithm.adv_estimator": "grpo", "actor.optim.clip_grad": 1e9}
    config = config_with(common | {"actor.ppo_max_token_len_per_gpu": 18} | settings)
    return config, start_roles(config, pool)


def saved_gradients(actor, folder):
    save_role(actor, folder, export_weights=False)
    saved = read_tensors(folder / "optimizer")
    return {name[6:-8]: tensor * 10 for name, tensor in saved.items() if name.endswith(".exp_avg")}


def assert_update_is_plain(config, roles, folder, routes, scratch):
    model, log_probs, of_routers = plain_update(folder, routes, 3.0, 0.5)
    batch = BATCH.with_columns({ROUTES: np.concatenate(routes)}) if routes else BATCH
    result = update(config, roles.actor, batch, records_routes=True)
    np.testing.assert_allclose(result.outputs[LOG_PROBS], log_probs[result.actions], atol=1e-4)
    plain.assert_tensors_agree(saved_gradients(roles.actor, scratch), model.gradients())
    norm = torch.nn.utils.get_total_norm(model.gradients().values()).item()
    expected = {"moe_aux_loss": model.balance_losses().mean().item(), "moe_z_loss": model.z_losses().mean().item()}
    expected |= {"grad_norm": norm, "loss": result.metrics["pg_loss"] + of_routers}
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    loads = {layer: own.tolist() for layer, own in enumerate(result.loads) if own.any()}
    assert loads == {layer: own.tolist() for layer, own in model.loads().items()}
    recorded = np.split(result.outputs[ROUTES], np.cumsum(np.diff(BATCH.offsets)[result.sequences])[:-1])
    for sequence, own in zip(result.sequences, recorded, strict=True):
        model.assert_chose(sequence, own[:-1])
        assert (own[-1] == -1).all()


@pytest.mark.parametrize("name", FAMILIES)
def test_replayed_routes_and_router_losses_give_the_plain_gradients(name, tiny_model, device):
    """Layers are recomputed in the backward pass, and a fifth of the tokens have no route."""
    config = config_with({"model.path": tiny_model(name), "actor.optim.clip_grad": 1e9})
    actor = build_actor(device, config)
    routes = made_up_routes(actor.expert_sizes, blank_share=0.2)
    model, log_probs, _ = plain_update(tiny_model(name), routes, 3.0, 0.5)
    assert (log_probs - plain_update(tiny_model(name))[1]).abs().max() > 0.01

    loads = np.zeros(actor.expert_sizes[:2], np.int64)
    for layer, own in model.loads().items():
        loads[layer] = own.numpy()
    task = RouterTask(terms=[BalanceLoss(3.0), ZLoss(0.5)], tokens=len(BATCH.tokens) - 9, loads=loads)
    batch = BATCH.with_columns({ROUTES: np.concatenate(routes)})
    prepared, objective = policy_sum(batch, config.actor_rollout_ref.actor, TARGETS)
    report = actor.update([prepared], objective, 0.0, task)
    np.testing.assert_allclose(report.outputs[LOG_PROBS], log_probs, atol=1e-4)
    plain.assert_tensors_agree(ranks.gradients(actor), model.gradients())
    assert report.routers.loads.tolist() == loads.tolist()


def test_a_router_that_returns_its_probabilities_has_its_losses_taken_on_its_logits():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 50, "head_dim": 8}
    sizes |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
    config = transformers.AutoConfig.for_model("gemma4_text", hidden_size_per_layer_input=0, **sizes)
    model, seen, logits = transformers.AutoModelForCausalLM.from_config(config).eval(), [], []
    for layer in model.model.layers:
        layer.router.proj.register_forward_hook(lambda _, __, output: logits.append(output))
    routing = Routing(loss_at=lambda scores: seen.append(scores) or scores.logits.sum())
    with Routers(model, family_of(config).expert_sizes).during(routing):
        model(torch.tensor([PROMPTS[0]]), use_cache=False)
    torch.testing.assert_close([(each.logits, each.are_sigmoids) for each in seen], [(each, False) for each in logits])


def test_a_route_outside_the_groups_that_a_router_would_pick_keeps_its_weight(device, tmp_path):
    options = tiny_config("deepseek_v3").to_diff_dict() | {"n_routed_experts": 8, "n_group": 4, "norm_topk_prob": False}
    options |= {"topk_method": "group_limited_greedy", "model_type": "deepseek_v2", "rope_parameters": None}
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**options)).save_pretrained(
        tmp_path
    )
    actor = build_actor(device, config_with({"model.path": tmp_path}))
    routes = made_up_routes(actor.expert_sizes)
    report = actor.forward([BATCH.with_columns({ROUTES: np.concatenate(routes)})])
    np.testing.assert_allclose(report.outputs[LOG_PROBS], plain_update(tmp_path, routes)[1], atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"actor.ppo_max_token_len_per_gpu": 4096, "model.enable_gradient_checkpointing": False},
        {"model.share_prefixes": False},
        {"model.use_remove_padding": False, "actor.ppo_max_token_len_per_gpu": 40},
    ],
    ids=["micro-batches", "one pass", "unshared", "padded"],
)
def test_router_losses_do_not_depend_on_how_tokens_are_packed(settings, cpu_pool, tiny_model, tmp_path):
    folder = tiny_model("glm4_moe")
    assert_update_is_plain(*start(cpu_pool(1), folder, LOSSES | settings), folder, None, tmp_path)


@pytest.mark.parametrize(("blank_share", "passes_ahead"), [(0.0, 0), (0.2, 1)])
def test_the_balance_loss_needs_no_pass_ahead_if_every_route_is_known(
    blank_share, passes_ahead, cpu_pool, tiny_model, tmp_path, monkeypatch
):
    folder = tiny_model("deepseek_v3")
    config, roles = start(cpu_pool(1), folder, LOSSES | {"actor.router_replay.mode": "R3"})
    passes, forward = [], roles.actor.forward
    monkeypatch.setattr(roles.actor, "forward", lambda *args: passes.append(args) or forward(*args))
    assert_update_is_plain(config, roles, folder, made_up_routes(roles.actor.expert_sizes, blank_share), tmp_path)
    assert len(passes) == passes_ahead


@pytest.mark.parametrize(
    ("name", "tensor", "pipeline", "expert", "replays", "others"),
    [
        ("glm4_moe", 2, 2, 2, True, {}),
        pytest.param("mixtral", 1, 1, 4, True, {}, marks=pytest.mark.slow),  # The last rank's expert gets no token.
        pytest.param("mixtral", 2, 1, 4, False, {}, marks=pytest.mark.slow),
        pytest.param("gpt_oss", 1, 2, 2, True, {}, marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", 2, 2, 1, False, {}, marks=pytest.mark.slow),
        pytest.param("glm4_moe", 2, 1, 2, True, {"actor.ulysses_sequence_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param("gpt_oss", 1, 2, 1, False, {"actor.ulysses_sequence_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param("mixtral", 2, 1, 2, True, {"model.use_remove_padding": False}, marks=pytest.mark.slow),
    ],
)
def test_no_layout_changes_them(name, tensor, pipeline, expert, replays, others, cpu_pool, tiny_model, tmp_path):
    sizes = {"tensor": tensor, "pipeline": pipeline, "expert": expert}
    settings = {f"actor.{kind}_model_parallel_size": size for kind, size in sizes.items()} | others
    config, roles = start(cpu_pool(4), tiny_model(name), LOSSES | settings | {"actor.router_replay.mode": "R3"})
    routes = made_up_routes(roles.actor.expert_sizes) if replays else None
    assert_update_is_plain(config, roles, tiny_model(name), routes, tmp_path)


@pytest.mark.parametrize("lora", [{}, {"model.lora_rank": 2}], ids=["own weights", "the actor's"])
def test_the_reference_routes_by_itself(lora, cpu_pool, tiny_model):
    folder, settings = tiny_model("mixtral"), {"actor.router_replay.mode": "R3", "actor.use_kl_loss": True}
    config, roles = start(cpu_pool(1), folder, settings | lora)
    routes = made_up_routes(roles.actor.expert_sizes)
    batch, limits = BATCH.with_columns({ROUTES: np.concatenate(routes)}), config.actor_rollout_ref.ref.pass_limits
    for role, own_routes in [(roles.actor, routes), (roles.reference, None)]:
        np.testing.assert_allclose(
            role.output(LOG_PROBS, batch, limits), plain_update(folder, own_routes)[1], atol=1e-4
        )


def test_frozen_routers_keep_their_bits_and_count_for_nothing_in_the_norm(tiny_model, device):
    settings = {"model.freeze_moe_router": True, "actor.optim.weight_decay": 0.5, "actor.optim.clip_grad": 1e9}
    config = config_with({"model.path": tiny_model("gpt_oss"), **settings})
    actor = build_actor(device, config)
    before = ranks.weights(actor)
    report = update_in_one_pass(actor, policy_sum(BATCH, config.actor_rollout_ref.actor, TARGETS), 1e-2)
    unchanged = {name for name, weight in ranks.weights(actor).items() if torch.equal(weight, before[name])}
    assert unchanged == {f"model.layers.{layer}.mlp.router.{kind}" for layer in (0, 1) for kind in ("weight", "bias")}
    others = [
        each for name, each in plain_update(tiny_model("gpt_oss"))[0].gradients().items() if name not in unchanged
    ]
    assert report.grad_norm == pytest.approx(torch.nn.utils.get_total_norm(others).item(), rel=1e-4)


def test_a_pass_makes_the_host_wait_no_more_often_with_more_experts_or_layers(device, tmp_path):
    def waits(name, **changes):
        transformers.AutoModelForCausalLM.from_config(tiny_config("mixtral", **changes)).save_pretrained(
            tmp_path / name
        )
        config = config_with({"model.path": tmp_path / name})
        actor = build_actor(device, config)
        batch = BATCH.with_columns({ROUTES: np.concatenate(made_up_routes(actor.expert_sizes))})
        prepared, objective = policy_sum(batch, config.actor_rollout_ref.actor, TARGETS)
        with Recording() as recording:
            actor.update([prepared], objective, 0.0, RouterTask(terms=[BalanceLoss(1.0), ZLoss(1.0)]))
        return len(recording.waits)

    assert waits("few") == waits("many", num_local_experts=16, num_hidden_layers=4)


@pytest.mark.parametrize(
    ("name", "way"), [*((name, "packed") for name in FAMILIES), ("deepseek_v3", "graphs"), ("glm4_moe", "padded")]
)
def test_the_engine_records_the_routes_of_the_models_own_forward(name, way, tiny_model, device):
    """In two turns, the second of which has a cache. Its senders lack all, some or none of the earlier routes."""
    config = config_with({"model.path": tiny_model(name), "model.use_remove_padding": way != "padded"})
    rollout = dataclasses.replace(config.actor_rollout_ref.rollout, max_num_seqs=5)
    replica = ActorReplica(device, build_actor(device, config), rollout)
    replica.record_routes()
    replica.load_weights()
    if way == "graphs":
        decode_as_on_cuda(replica)
    assert not any(verdict.problem for verdict in check_decoder(replica))
    sampling = Sampling(stop_ids=(1, 5, 6, 7), records_routes=True)
    requests = [
        Request(tuple(PROMPTS[row]), sampling, 3 + 2 * row, row, row // 3, row, str(row)) for row in ROWS.tolist()
    ]
    for _ in range(2):
        futures = [replica.submit(request) for request in requests]
        replica.serve()
        model, next_turn = PlainExperts(tiny_model(name)), []
        for row, (request, future) in enumerate(zip(requests, futures, strict=True)):
            reply = future.result(0)
            ids = (*request.prompt_ids, *reply.token_ids)
            model.outputs(request.prompt_ids, reply.token_ids)
            assert len(reply.columns[ROUTES]) == len(ids) - 1 - request.routes_from
            model.assert_chose(row, reply.columns[ROUTES])
            next_turn.append(
                dataclasses.replace(request, prompt_ids=(*ids, 8), routes_from=[0, 2, len(ids) - 1][row % 3])
            )
        requests = next_turn


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=2, max_size=6), st.booleans()), min_size=1, max_size=6))
def test_a_shared_token_gets_the_route_of_the_first_sequence_that_has_one(rows):
    sequences = [tokens for tokens, _ in rows]
    masks = [[1] * (len(each) - 1) for each in sequences]
    batch = TokenBatch.of([each[:1] for each in sequences], [each[1:] for each in sequences], masks, range(len(rows)))
    routes = np.concatenate([[row if has else -1] * len(tokens) for row, (tokens, has) in enumerate(rows)])
    agreed = with_agreed_routes(batch.with_columns({ROUTES: routes.astype(np.int8).reshape(-1, 1, 1)}))
    expected = []
    for tokens in sequences:
        for end in range(1, len(tokens)):
            readers = [row for row, (other, has) in enumerate(rows) if has and other[:-1][:end] == tokens[:end]]
            expected.append(min(readers, default=-1))
        expected.append(-1)
    assert agreed.columns[ROUTES].ravel().tolist() == expected
    assert loads_of(agreed, ExpertSizes(1, 6, 1)).tolist() == [[expected.count(expert) for expert in range(6)]]
    known = sum(each >= 0 for each in expected) / (len(expected) - len(rows))
    assert replay_metrics(agreed, [0]) == {"actor/moe/replayed_ratio": pytest.approx(known)}


@pytest.mark.parametrize(("experts", "size"), [(128, 1), (129, 2), (512, 2)])
def test_a_route_takes_one_byte_where_that_holds_every_expert(experts, size):
    dtype = ExpertSizes(1, experts, 1).route_dtype
    assert dtype.itemsize == size and np.array([-1, experts - 1]).astype(dtype).tolist() == [-1, experts - 1]


def test_load_metrics_leave_out_dense_layers_and_run_from_even_to_collapsed():
    metrics = load_metrics(np.array([[0, 0, 0, 0], [5, 5, 5, 5], [10, 10, 0, 0]]), chosen=2)
    by_layer = {"max_vio": (0, 1), "min_vio": (0, -1), "avg_vio": (0, 1), "concentration": (0, 1)}
    expected = {}
    for name, (even, collapsed) in by_layer.items():
        expected |= {f"{name}/layer_1": even, f"{name}/layer_2": collapsed}
        expected |= {f"{name}/max": max(even, collapsed), f"{name}/avg": (even + collapsed) / 2}
    assert metrics == pytest.approx(expected)


@pytest.mark.parametrize(("name", "layers"), [("deepseek_v3", [1]), ("nemotron_h", [4]), ("jamba", []), ("llama", [])])
def test_a_family_finds_its_layers_of_experts(name, layers):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny_config(name))
    assert [block.layer for block in family_of(model.config).expert_blocks(model)] == layers
