"""What a run began with, its models and its rows, by which a checkpoint is known to be of this run or of another."""

import dataclasses
import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from configs.leaves import leaves_of
from configs.roles import RoleSpec
from configs.schema import DataConfig
from rollout.prompts import Row, canonical
from trainer.checkpoints.identity.weight_digest import adapter_digest, model_digest
from trainer.checkpoints.manifest import Manifest
from trainer.data.stream import DataPosition, PromptStream

_ROWS = "data.train_files"
_READ_COLUMNS = ("data_source", "reward_model", "extra_info", "agent_name")  # A row has what they say in its fields.


@dataclass(frozen=True)
class _Weights:
    """A model or an adapter."""

    key: str
    location: str | None

    def digest(self, may_download: bool = False) -> str | None:
        read = adapter_digest if self.key.endswith("lora_adapter_path") else model_digest
        return read(self.location, may_download) if self.location else None


class RunOrigin:
    def __init__(self, models: Mapping[str, RoleSpec], rows: Sequence[Row]) -> None:
        """`models` are by role."""
        self._weights = list(_weights_of(models, models))
        self._digests = {each.key: each.digest() for each in self._weights}
        self._digests[_ROWS] = _rows_digest(rows)

    def digests(self) -> dict[str, str]:
        """By config key. A model from the Hub may have been downloaded only since the start."""
        for each in self._weights:
            self._digests[each.key] = self._digests[each.key] or each.digest()
        return {key: digest for key, digest in self._digests.items() if digest}

    def other_rows(self, saved: Manifest, config: DataConfig, rows: Sequence[Row]) -> list[str]:
        before = saved.settings["data"]
        position = PromptStream.resumed(rows, config, DataPosition()).position
        has_same_prompts = position.fingerprint == saved.progress.data.fingerprint
        has_same_files = before["train_files"] == list(config.train_files)
        if config.custom_cls.path and has_same_files:  # Such a class may vary its rows at random, so only they count.
            is_same = has_same_prompts
        elif _ROWS in saved.origin:
            is_same = saved.origin[_ROWS] == self._digests[_ROWS]
        else:  # Format 1 knows only the prompts.
            is_same = has_same_prompts
        if is_same:
            return []
        what = "truths, extra_info, agents or columns" if has_same_prompts and not config.custom_cls.path else "rows"
        names = [file if isinstance(file, str) else file["path"] for file in before["train_files"]]
        has_holdout = config.holds_out or before.get("val_holdout")
        steps = "held out, capped and filtered" if has_holdout else "capped and filtered"
        return [f"{_ROWS}, as {steps}, gives other {what} than {', '.join(names)} gave"]


def other_models(
    saved: Manifest, models: Mapping[str, RoleSpec], roles: Collection[str], may_download: bool
) -> list[str]:
    """How the models of these roles differ from those that the checkpoint's run began with."""
    settings = leaves_of(saved.settings)
    differences = []
    for now in _weights_of(models, roles):
        before = dataclasses.replace(now, location=settings.get(now.key))
        difference = _difference(before, saved.origin.get(now.key), now, may_download)
        if difference:
            differences.append(difference)
    return differences


def _difference(before: _Weights, recorded: str | None, now: _Weights, may_download: bool) -> str | None:
    renamed = f"{now.key} is {now.location}, and was {before.location}"
    has_same_name = before.location == now.location
    if not (before.location and now.location):
        return None if has_same_name else renamed
    if has_same_name and not recorded:
        return None
    old = recorded or before.digest()
    new = now.digest(may_download) if old else None
    if not (old and new):
        return None if has_same_name else f"{renamed}; their weights are not both at hand to be compared"
    if old == new:
        return None
    if has_same_name:
        return f"{now.key}: the weights in {now.location} have been replaced"
    return f"{renamed}, with other weights"


def _weights_of(models: Mapping[str, RoleSpec], roles: Collection[str]) -> Iterator[_Weights]:
    for name in roles:
        role = models[name]
        yield _Weights(role.path_key, role.model.path)
        yield _Weights(f"{role.model_section}.lora_adapter_path", role.model.lora_adapter_path)


def _rows_digest(rows: Sequence[Row]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        others = {name: value for name, value in row.columns.items() if name not in _READ_COLUMNS}
        read = [row.messages, row.data_source, row.ground_truth, row.extra_info, row.agent_name, row.scorer, others]
        digest.update(canonical(read))
    return digest.hexdigest()[:32]
