"""A PPO step of large models on a cluster's ranks, of which several are run, one after another."""

import itertools
import multiprocessing
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from configs.compose import load_config
from configs.replicas import PoolShape
from configs.roles import roles_of
from configs.schema import Config, Layout, PassLimits, ShardingConfig
from configs.schema.setting import with_setting
from configs.sections import ACTOR
from scripts.rehearsal.collectives import Wait, bytes_into_node, mismatch, recording
from scripts.rehearsal.compiling import compiled_by
from scripts.rehearsal.findings import Finding
from scripts.rehearsal.meta_device import meta_device, without_kernels
from scripts.rehearsal.ppo import Rank, batch_of
from trainer.preflight.choices import chosen_roles, described
from trainer.preflight.hardware import GIB, Hardware
from trainer.preflight.memory import Workload
from trainer.preflight.shapes import ModelShape
from trainer.preflight.traffic import Passes
from workers.parallel.dims import ParallelDims
from workers.tokens.batch import TokenBatch
from workers.training.planning import plan_passes

NODE_SIZE = 8
_DENSE = {"model_type": "qwen2", "vocab_size": 152064, "hidden_size": 5120, "intermediate_size": 27648}
_DENSE |= {"num_attention_heads": 40, "num_key_value_heads": 8}
QWEN2_32B: dict[str, Any] = {**_DENSE, "num_hidden_layers": 64}
QWEN3_235B = {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 4096, "num_hidden_layers": 94}
QWEN3_235B |= {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "intermediate_size": 12288}
QWEN3_235B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}
_LIMITS = PassLimits(tokens=16384, sequences=None)
_BYTES_A_PARAMETER = 8  # In a micro-batch of an update: two gathers in bf16, and one reduction in fp32.
_REDUCTIONS_OF_A_LAYER = 6  # Attention's and the MLP's: forward, recomputed and backward.
_ESTIMATES_ERROR = 0.1


@dataclass(frozen=True)
class Case:
    sizes: Mapping[str, Any]
    layout: Layout
    ranks: tuple[int, ...]  # Those that run.
    devices: int = 64
    keeps: bool = False  # Whether the actor gathers and reduces once per update, which must halve its traffic.

    @property
    def dims(self) -> ParallelDims:
        return ParallelDims(self.layout, self.devices)

    @property
    def shape(self) -> transformers.PreTrainedConfig:
        return transformers.AutoConfig.for_model(**self.sizes)

    @property
    def config(self) -> Config:
        config = load_config([f"{ACTOR}.use_kl_loss=true"])
        for key in ("keep_gathered", "reduce_once"):
            config = with_setting(config, f"{ACTOR}.fsdp_config.{key}", self.keeps)
        return config

    def __str__(self) -> str:
        return f"{self.sizes['num_hidden_layers']} layers of {self.sizes['model_type']}, {self.dims}"


QUICK = [Case({**_DENSE, "num_hidden_layers": 2}, Layout(tensor=4, pipeline=2, context=2), ranks=(0, 32, 61))]
WHOLE = [
    Case(QWEN2_32B, Layout(), ranks=(0, 60)),
    # With two copies of each shard and tied embeddings. Some two of these ranks meet in each kind of group.
    Case(
        {**_DENSE, "num_hidden_layers": 8, "tie_word_embeddings": True},
        Layout(tensor=2, pipeline=4, fsdp_size=4, context=2),
        ranks=(0, 16, 32, 48, 49, 50, 56, 62),
    ),
    Case(QWEN3_235B, Layout(tensor=2, pipeline=8, expert=8), ranks=(0, 31, 32, 224), devices=256, keeps=True),
]


def rehearse(quick: bool) -> Iterator[Finding]:
    for case in QUICK if quick else [_recipe(), *WHOLE]:
        yield from check(case)


def _recipe() -> Case:
    """The 32B recipe's layout, and what its plan chooses on GPUs of 80 GB."""
    config = load_config(config_name="recipes/math_dapo_32b")
    prompt = config.data.max_prompt_length
    shapes = {"actor": ModelShape.of(transformers.AutoConfig.for_model(**QWEN2_32B))}
    workload = Workload(shapes, prompt, prompt, prompt + config.data.max_response_length)
    pool = PoolShape(config.trainer.nnodes, NODE_SIZE, "trainer")
    [actor] = chosen_roles(config, workload, Hardware("cuda", "bfloat16", 80 * GIB, pool))
    assert actor.sharding == ShardingConfig(keep_gathered=True, reduce_once=True), "the recipe leaves no room for them"
    return Case(QWEN2_32B, actor.layout, ranks=(0, 32, 61), devices=pool.size, keeps=True)


def check(case: Case) -> Iterator[Finding]:
    config = case.config
    plan = _plan(case)
    records = {}
    for rank in case.ranks:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            records[rank] = process.submit(_record, case, config, plan, rank).result()

    whole = {rank: list(itertools.chain(*phases.values())) for rank, phases in records.items()}
    problem = mismatch(whole)
    agreed = f"{sum(map(len, whole.values())):,} calls of ranks {', '.join(map(str, case.ranks))} all match"
    yield Finding(f"{case}, collectives", problem or agreed, bool(problem))

    def busiest(phase: str) -> float:
        return max(bytes_into_node(phases[phase], rank, NODE_SIZE) for rank, phases in records.items())

    actor = roles_of(config)[0]
    shape = ModelShape.of(case.shape)
    count = len(plan[0])
    moved = busiest("actor's update")
    limit = _BYTES_A_PARAMETER * shape.parameters / (2 if case.keeps else 1)
    figure = f"{moved / count / 1e9:.1f} GB a micro-batch, limit {limit / 1e9:.1f} GB. It {described(actor)}"
    yield Finding(f"{case}, into a node in the actor's update", figure, not 0 < moved / count <= limit)

    if case.dims.tensor > 1:
        yield _reductions_of_tokens(case, records[case.ranks[0]]["actor's update"], count)

    tokens = sum(len(batch.tokens) for batch in plan[0]) / count / case.dims.context
    estimated = Passes(actor, shape, case.dims, NODE_SIZE, 2, count, tokens).traffic.between_nodes
    figure = f"{estimated / 1e9:.1f} GB, against {moved / 1e9:.1f} GB"
    yield Finding(f"{case}, the plan's estimate of that update", figure, abs(estimated / moved - 1) > _ESTIMATES_ERROR)
    by_phase = [f"{phase} {busiest(phase) / 1e9:.1f}" for phase in records[case.ranks[0]]]
    yield Finding(f"{case}, GB into a node in a step of {count} micro-batches", ", ".join(by_phase), False)


def _reductions_of_tokens(case: Case, update: list[Wait], passes: int) -> Finding:
    """FSDP's are in fp32."""
    calls = itertools.chain.from_iterable(update)
    reductions = sum("reduce" in call.kind and call.dtype == torch.bfloat16 for call in calls)
    each = reductions / passes / (case.sizes["num_hidden_layers"] // case.dims.pipeline)
    figure = f"{each:g} a layer and micro-batch, limit {_REDUCTIONS_OF_A_LAYER}"
    return Finding(f"{case}, TP's reductions", figure, not 0 < each <= _REDUCTIONS_OF_A_LAYER)


def _plan(case: Case) -> list[list[TokenBatch]]:
    """Each data-parallel rank's micro-batches. All differ in size, and the last ranks' second one is empty."""
    lengths = np.random.default_rng(0).integers(8000, 15000, size=case.dims.data * 5 // 4)
    batch = batch_of(lengths.tolist(), prompt_length=1000)
    plan = plan_passes(batch, np.arange(len(batch)), _LIMITS, case.dims.data)
    by_data_rank = []
    for bundles in plan:
        by_data_rank.append([batch.select(np.array(bundle.sequences, np.int64)) for bundle in bundles])
    return by_data_rank


def _record(case: Case, config: Config, plan: list[list[TokenBatch]], rank: int) -> dict[str, list[Wait]]:
    record = {}
    with meta_device(rank, case.devices) as device, compiled_by(without_kernels):
        with recording() as record["start-up"]:
            roles = Rank.build(device, config, case.shape, case.shape, case.layout)
        passes = case.dims.work_by_rank(plan)[rank]
        for name, phase in roles.phases(passes).items():
            with recording() as record[name]:
                phase()
    return record
