"""What the devices of a pool are told, so that they find each other and agree."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeAlias

from ray.actor import ActorHandle

from configs.schema.trainer import Precision

Rendezvous: TypeAlias = "Path | ActorHandle[Any]"


@dataclass(frozen=True)
class GroupSpec:
    world_size: int
    devices_per_node: int
    device_type: str
    precision: Precision
    timeout: timedelta
    deterministic: bool
    is_bridged: bool = False  # Whether it joins a pool that may be on other nodes.
