"""Checks that need the size of the pools, or their nodes."""

import shutil
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ray

from configs.components import engines_of
from configs.errors import Findings, LockstepError
from configs.replicas import PoolShape, replicas_per_node
from configs.schema import Config
from configs.sections import CRITIC
from workers.cluster.device import Device
from workers.cluster.pools import Pools
from workers.parallel.layout_check import check_layout

_PROPAGATION_SECONDS = 10.0  # A network file system may take a moment to show a new file.


def check_sizes(config: Config, model_configs: Mapping[str, Any], shape_of: Callable[[str], PoolShape | None]) -> None:
    """`model_configs` has each role that the run has, by its section."""
    findings = Findings()
    for section, model_config in model_configs.items():
        findings.attempt(check_layout, config.layouts[section], section, model_config, shape_of(section))
    for section, path, engine in engines_of(config):
        if shape := shape_of(section):
            findings.attempt(replicas_per_node, engine, path, shape)
    findings.raise_any()


def check_shared_folder(run_folder: Path, resumed_from: Path | None, saves: bool, pools: Pools) -> None:
    """Each rank writes and reads its own part of a checkpoint, so all must see the driver's folder."""
    if saves:
        check_folder_renames(run_folder)
    probe = run_folder / f".probe-{uuid.uuid4().hex}"
    wanted = [path for path in (probe if saves else None, resumed_from) if path]
    try:
        if saves:
            probe.touch()
        for path in wanted:
            for pool in {pools.trainer, pools.of(CRITIC)}:
                if blind := sorted(set(filter(None, pool.devices.call(_address_if_missing, path)))):
                    folder, key = (run_folder, "default_local_dir") if path is probe else (path, "resume_from_path")
                    raise LockstepError(
                        f"trainer.{key}: the node(s) {', '.join(blind)} do not see {folder} as the driver does. "
                        "Put it on storage that all nodes share."
                    )
    finally:
        if saves:
            probe.unlink(missing_ok=True)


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
