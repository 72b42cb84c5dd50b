"""Checks that need the size of the pools, or their nodes."""

import shutil
import time
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import ray

from configs.errors import Findings, LockstepError
from configs.replicas import PoolShape, count_replicas
from configs.roles import engines_of, sharded_roles
from configs.schema import Config
from workers.cluster import installation
from workers.cluster.devices.device import Device
from workers.cluster.pool import Pool
from workers.parallel.layout_check import check_layout

_PROPAGATION_SECONDS = 10.0  # A network file system may take a moment to show a new file.


def check_sizes(config: Config, model_configs: Mapping[str, Any], trainers_pool: PoolShape | None) -> None:
    """`model_configs` is by the role's name. `trainers_pool` is None while its size is unknown."""
    findings = Findings()
    for role in sharded_roles(config):
        if role.name in model_configs:
            pool = role.pool or trainers_pool
            findings.attempt(check_layout, role.layout, role.section, model_configs[role.name], pool)
    for engine in engines_of(config):
        pool = engine.pool or trainers_pool
        if pool:
            findings.attempt(count_replicas, engine.config, engine.section, pool)
    findings.raise_any()


def check_same_source(pools: Collection[Pool]) -> None:
    """A cluster's nodes import the copy that their own environment has."""
    checksums = installation.source_checksums()
    for pool in pools:
        differences = [found for found in pool.devices.call(_first_difference, checksums) if found]
        if differences:
            raise LockstepError(
                f"The cluster has another version of Lockstep than the driver's, in {installation.ROOT}: "
                f"{differences[0]} differs. Install the same version on every node, and start the driver from it."
            )


def _first_difference(device: Device, drivers: Mapping[str, int]) -> str | None:
    for name, checksum in sorted(installation.source_checksums().items()):
        if drivers.get(name, checksum) != checksum:
            return f"{installation.ROOT / name} on {ray.util.get_node_ip_address()}"
    return None


def check_shared_folder(run_folder: Path, resumed_from: Path | None, saves: bool, pools: Collection[Pool]) -> None:
    """`pools` are those of the roles that train. Each of their ranks writes and reads its part of a checkpoint."""
    if saves:
        check_folder_renames(run_folder)
        probe = run_folder / f".probe-{uuid.uuid4().hex}"
        try:
            probe.touch()
            _require_seen(probe, pools, "trainer.default_local_dir", run_folder)
        finally:
            probe.unlink(missing_ok=True)
    if resumed_from:
        _require_seen(resumed_from, pools, "trainer.resume_from_path", resumed_from)


def _require_seen(path: Path, pools: Collection[Pool], key: str, folder: Path) -> None:
    for pool in pools:
        blind = {address for address in pool.devices.call(_address_if_missing, path) if address}
        if blind:
            raise LockstepError(
                f"{key}: the node(s) {', '.join(sorted(blind))} do not see {folder} as the driver does. "
                "Put it on storage that all nodes share."
            )


def check_folder_renames(run_folder: Path) -> None:
    """A save ends by renaming its folder, which mounts of object stores refuse. It needs no Ray."""
    probe = run_folder / f".probe-{uuid.uuid4().hex}"
    renamed = probe.with_suffix(".renamed")
    try:
        # Shaped like a checkpoint, since gcsfuse does rename a folder that is empty.
        (probe / "actor").mkdir(parents=True)
        (probe / "actor" / "weights").write_text("0")
    except OSError as error:
        shutil.rmtree(probe, ignore_errors=True)
        raise LockstepError(f"trainer.default_local_dir: cannot write in {run_folder}: {error.strerror}.") from None
    try:
        probe.rename(renamed)
    except OSError as error:
        raise LockstepError(
            f"trainer.default_local_dir: a folder in {run_folder} cannot be renamed ({error.strerror}), so no "
            "checkpoint could be saved. Mounts of S3 and Cloud Storage buckets do this. Choose a disk or a network "
            "file system, or with gcsfuse a bucket that has a hierarchical namespace."
        ) from None
    finally:
        for folder in (probe, renamed):
            shutil.rmtree(folder, ignore_errors=True)


def _address_if_missing(device: Device, path: Path) -> str | None:
    deadline = time.monotonic() + _PROPAGATION_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            return str(ray.util.get_node_ip_address())
        time.sleep(0.2)
    return None
