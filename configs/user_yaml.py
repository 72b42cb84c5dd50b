"""Reads users' YAML: the files that keys point to, and those that Hydra composes."""

from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from configs.errors import LockstepError
from configs.user_text import as_text


def read_user_yaml(location: str, key: str) -> tuple[Any, Path]:
    """Its content and its path. `location` is a file, or pkg://configs/... for one of ours. ${...} is resolved."""
    if location.startswith("pkg://"):
        path = Path(__file__).parents[1] / location.removeprefix("pkg://")
    else:
        path = Path(location).expanduser().absolute()
    _, tree = _load(path, key)
    try:
        return OmegaConf.to_container(tree, resolve=True), path
    except OmegaConfBaseException as error:
        raise _unreadable(path, key, error) from None


class UserConfigSource(FileConfigSource):
    """Hydra's own source reads only UTF-8, and misses a `# @package` line behind a byte-order mark."""

    @staticmethod
    def scheme() -> str:
        return "user"

    def load_config(self, config_path: str) -> ConfigResult:
        text, tree = _load(Path(self.path, self._normalize_file_name(config_path)), "--config-name")
        return ConfigResult(self.provider, self.full_path(), tree, self._get_header_dict(text))


def _load(path: Path, key: str) -> tuple[str, DictConfig | ListConfig]:
    try:
        with as_text(path.open("rb")) as file:
            text = file.read()
            file.seek(0)
            return text, OmegaConf.load(file)
    except (OSError, ValueError, RecursionError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise _unreadable(path, key, error) from None


def _unreadable(path: Path, key: str, error: Exception) -> LockstepError:
    reason = " ".join(str(error).split())
    if isinstance(error, UnicodeError):
        reason = "It is not UTF-8 or UTF-16 text. Save it as UTF-8."
    elif isinstance(error, RecursionError) or "RecursionError" in reason:
        reason = "It is nested too deeply, or an alias holds itself."
    elif isinstance(error, yaml.MarkedYAMLError) and error.problem_mark and "'\\t'" in reason:
        reason = f"It is not valid YAML: line {error.problem_mark.line + 1} has a tab. Use spaces."
    elif isinstance(error, yaml.YAMLError):
        reason = f"It is not valid YAML: {reason}"
    return LockstepError(f"{key}: cannot read {path}. {reason}")
