"""The driver's side of the checks. Each runs once for a model and a kind of device, and all ranks follow it."""

import dataclasses
import gc
import logging
import math
from collections.abc import Callable, Hashable

from configs.roles import RoleSpec
from configs.schema import ModelConfig
from workers.checks.architecture import choose_fast_paths
from workers.checks.attention import check_tree_attention
from workers.checks.decoder import avoid_parts, check_decoder
from workers.checks.head import check_head
from workers.checks.layers import check_layers
from workers.checks.offloading import check_offloading
from workers.checks.recurrence import check_recurrence
from workers.checks.verdict import Verdict, failed_parts, without_parts
from workers.cluster.devices.device import Device
from workers.cluster.pool import Hosted, Pool
from workers.decoding.replica import Replica
from workers.model.fast_paths import AttentionShape, FastPaths
from workers.model.loading import OpenModel
from workers.training import compiling, ferry

logger = logging.getLogger("lockstep")

Opener = Callable[[ModelConfig, str], OpenModel]


class StartupChecks:
    def __init__(self) -> None:
        self.verdicts: list[Verdict] = []
        self._models: dict[Hashable, FastPaths] = {}
        self._kernels: dict[Hashable, list[Verdict]] = {}

    def of_model(self, pool: Pool, open_model: Opener, settings: ModelConfig, key: str, max_length: int) -> FastPaths:
        """What the architecture allows, on any device. `key` is where its path was set."""
        options = (str(settings.override_config), settings.use_remove_padding, settings.use_images)
        subject = (open_model, settings.location, options)
        if subject not in self._models:
            self._models[subject] = pool.devices.call_on(0, _check_architecture, open_model, settings, key, max_length)
        return self._models[subject]

    def for_training(self, pool: Pool, allowed: FastPaths, head_ranks: int, temperature: float) -> FastPaths:
        """Those of the allowed paths whose kernels give right outputs and gradients on the pool's devices."""
        verdicts = []
        if allowed.packing:
            shapes = tuple(_split(shape, head_ranks) for shape in allowed.attention_shapes)
            verdicts += self._on_each_kind(pool, check_tree_attention, shapes)
        if allowed.packing and allowed.scan_shapes:
            verdicts += self._on_each_kind(pool, check_recurrence, allowed.scan_shapes)
        if allowed.head_shape:
            verdicts += self._on_each_kind(pool, check_head, allowed.head_shape, temperature)
        return without_parts(allowed, failed_parts(verdicts))

    def for_role(self, pool: Pool, paths: FastPaths, open_model: Opener, spec: RoleSpec) -> FastPaths:
        """With compiled layers and pinned offloading, where the role asks for them and they pass."""
        verdicts = []
        if spec.sharding.offloads and ferry.offloads_from(pool.device_type):
            verdicts += self._on_each_kind(pool, check_offloading)
        if compiling.is_wanted(spec, pool.device_type):
            if obstacle := pool.devices.call_on(0, compiling.obstacle, spec, paths):
                logger.info("The %s's layers are not compiled: %s.", spec.name, obstacle)
            else:
                paths = dataclasses.replace(paths, compiled_layers=True)
                for rank in pool.first_rank_by_kind.values():
                    verdicts += self._recorded(pool.devices.call_on(rank, check_layers, open_model, spec, paths))
        return without_parts(paths, failed_parts(verdicts))

    def of_decoders(self, pool: Pool, replicas: Hosted[Replica]) -> None:
        """Makes all the replicas avoid a part that fails on any kind of device. They must hold their weights."""
        verdicts = []
        for rank in pool.first_rank_by_kind.values():
            verdicts += self._recorded(replicas.call_on(rank, check_decoder))
        replicas.call(avoid_parts, failed_parts(verdicts))
        paths = replicas.call_on(0, lambda replica: replica.fast_paths)
        if not paths.packing and not paths.pads_decoding:
            logger.info("The embedded engine decodes one sequence at a time.")

    def _on_each_kind(self, pool: Pool, check: Callable[..., list[Verdict]], *arguments: Hashable) -> list[Verdict]:
        verdicts = []
        for kind, rank in pool.first_rank_by_kind.items():
            subject = (check, kind, pool.dtype, arguments)
            if subject not in self._kernels:
                self._kernels[subject] = self._recorded(pool.devices.call_on(rank, check, *arguments))
            verdicts += self._kernels[subject]
        return verdicts

    def _recorded(self, verdicts: list[Verdict]) -> list[Verdict]:
        self.verdicts += verdicts
        for verdict in verdicts:
            if verdict.problem:
                logger.warning("%s", verdict)
        return verdicts


def _check_architecture(
    device: Device, open_model: Opener, settings: ModelConfig, key: str, max_length: int
) -> FastPaths:
    gc.freeze()  # Going through all older objects too would take a second.
    try:
        return choose_fast_paths(
            open_model(settings, key), settings.use_remove_padding, max_length, bool(settings.use_images)
        )
    finally:
        gc.collect()  # The model is in cycles, with its embeddings in fp32 and the pages of its files.
        gc.unfreeze()


def _split(shape: AttentionShape, head_ranks: int) -> AttentionShape:
    """What one of the ranks that divide the heads attends with."""
    return shape._replace(
        heads=shape.heads // head_ranks, key_heads=shape.key_heads // math.gcd(shape.key_heads, head_ranks)
    )
