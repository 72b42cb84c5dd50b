"""A PPO step of a model of Qwen2.5-32B's shape on 64 ranks, of which several are run, one after another."""

import itertools
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import numpy as np
import transformers

from configs.compose import load_config
from configs.schema import Config, Layout, PassLimits
from configs.sections import ACTOR
from scripts.rehearsal.collectives import Wait, bytes_into_node, mismatch, recording
from scripts.rehearsal.compiling import compiled_by
from scripts.rehearsal.findings import Finding
from scripts.rehearsal.meta_device import meta_device, without_kernels
from scripts.rehearsal.ppo import Rank, batch_of, blank_model
from workers.parallel.dims import ParallelDims
from workers.tokens.batch import TokenBatch
from workers.training.planning import plan_passes

WORLD_SIZE, NODE_SIZE = 64, 8
_WIDTHS = {"hidden_size": 5120, "intermediate_size": 27648, "num_attention_heads": 40, "num_key_value_heads": 8}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "head_dim": 128}
_LIMITS = PassLimits(tokens=16384, sequences=None)
_BYTES_A_PARAMETER = 8  # In a micro-batch of an update: two gathers in bf16, and one reduction in fp32.


@dataclass(frozen=True)
class Case:
    layout: Layout
    ranks: tuple[int, ...]  # Those that run.
    layers: int = 64
    is_tied: bool = False

    @property
    def dims(self) -> ParallelDims:
        return ParallelDims(self.layout, WORLD_SIZE)

    @property
    def shape(self) -> transformers.PreTrainedConfig:
        sizes = {"vocab_size": 152064, "num_hidden_layers": self.layers, **_WIDTHS}
        if self.layout.expert > 1:
            return transformers.AutoConfig.for_model("qwen3_moe", **sizes, **_EXPERTS)
        return transformers.AutoConfig.for_model("qwen2", tie_word_embeddings=self.is_tied, **sizes)

    def __str__(self) -> str:
        return f"{self.layers} layers, {self.dims}"


QUICK = [Case(Layout(tensor=4, pipeline=2), ranks=(0, 32, 61), layers=2)]
WHOLE = [
    Case(Layout(tensor=4), ranks=(0, 60)),
    # With two copies of each shard and tied embeddings. Some two of these ranks meet in each kind of group.
    Case(Layout(tensor=2, pipeline=4, fsdp_size=4), ranks=(0, 16, 32, 48, 49, 56, 62), layers=8, is_tied=True),
    Case(Layout(tensor=2, pipeline=2, expert=8), ranks=(0, 7, 24, 32, 63), layers=4),
]


def rehearse(quick: bool) -> Iterator[Finding]:
    for case in QUICK if quick else WHOLE:
        yield from check(case)


def check(case: Case) -> Iterator[Finding]:
    config = load_config([f"{ACTOR}.use_kl_loss=true"])
    plan = _plan(case)
    parameters = blank_model(case.shape).num_parameters()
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

    passes = len(plan[0])
    moved = busiest("actor's update") / passes
    limit = _BYTES_A_PARAMETER * parameters
    figure = f"{moved / 1e9:.1f} GB a micro-batch, limit {limit / 1e9:.1f} GB"
    yield Finding(f"{case}, into a node in the actor's update", figure, not 0 < moved <= limit)
    by_phase = [f"{phase} {busiest(phase) / 1e9:.1f}" for phase in records[case.ranks[0]]]
    yield Finding(f"{case}, GB into a node in a step of {passes} micro-batches", ", ".join(by_phase), False)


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
    with meta_device(rank, WORLD_SIZE) as device, compiled_by(without_kernels):
        with recording() as record["start-up"]:
            roles = Rank.build(device, config, case.shape, case.shape, case.layout)
        passes = case.dims.work_by_rank(plan)[rank]
        for name, phase in roles.phases(passes).items():
            with recording() as record[name]:
                phase()
    return record
