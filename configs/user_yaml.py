"""Reads a YAML file that a key points to."""

from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from configs.errors import LockstepError


def read_user_yaml(location: str, key: str) -> tuple[Any, Path]:
    """Its content and its path. `location` is a file, or pkg://configs/... for one of ours. ${...} is resolved."""
    is_ours = location.startswith("pkg://")
    path = Path(__file__).parents[1] / location[6:] if is_ours else Path(location).expanduser().absolute()
    try:
        return OmegaConf.to_container(OmegaConf.load(path), resolve=True), path
    except (OSError, UnicodeError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise LockstepError(f"{key}: cannot read {path}. {' '.join(str(error).split())}") from None
