"""An entry of `data.train_files` or `data.val_files`, with the settings by which its rows are read."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import Any

from configs.schema import DataConfig
from configs.schema.data import INHERITED, DataFile
from configs.schema.setting import keys_of
from trainer.data.reading.hub import HubDataset
from trainer.data.reading.shards import FORMATS, expanded, format_of
from trainer.data.templates import Template
from workers.media.reading import Spool

logger = logging.getLogger("lockstep")

_INHERITABLE = [key.name for key in keys_of(DataFile()) if key.default == INHERITED]


@dataclass(frozen=True)
class Entry:
    file: DataFile
    config: DataConfig  # With the entry's own settings in it.
    name: str  # The data source of last resort.
    prompt: Template | None
    ground_truth: Template | None
    spool: Spool = dataclasses.field(default_factory=Spool)

    @classmethod
    def of(cls, given: str | DataFile, data: DataConfig, key: str) -> "Entry":
        """`key` is where it stands, such as `data.train_files.0`."""
        file = DataFile.of(given)
        own: dict[str, Any] = {name: getattr(file, name) for name in _INHERITABLE if getattr(file, name) != INHERITED}
        # An entry's own column comes before a template that is there for the other entries.
        if "prompt_key" in own:
            own.setdefault("prompt_template", None)
        if "ground_truth_key" in own:
            own.setdefault("ground_truth_template", None)
        if data.custom_cls.path:  # The class builds the prompts, and many read keys of these names.
            own |= {"prompt_template": None, "system_prompt": None}
        config = dataclasses.replace(data, **own)

        def template(text: str | None, name: str) -> Template | None:
            own_key = f"{key}.{name}" if name in own else f"data.{name}"
            return None if text is None else Template(text, own_key)

        try:
            name = _name_of(file)
        except OSError:  # Reading it will say what is wrong.
            name = file.path
        prompt = template(config.prompt_template, "prompt_template")
        entry = cls(file, config, name, prompt, template(config.ground_truth_template, "ground_truth_template"))
        entry._warn_of_likely_mistakes()
        return entry

    def _warn_of_likely_mistakes(self) -> None:
        for template in filter(None, [self.prompt, self.ground_truth]):
            if template.text and not template.paths:
                logger.warning(f"{template.key} reads no column, so it gives each row of {self.file} the same text.")
        answers = self.ground_truth.paths if self.ground_truth else {self.config.ground_truth_key}
        if self.prompt and answers and answers <= self.prompt.paths:
            logger.warning(f"{self.prompt.key} puts the ground truth of {self.file} into its prompts.")


def _name_of(file: DataFile) -> str:
    """A Hub data set's id, a folder's name, or a file's without its suffixes."""
    dataset = HubDataset.of(file)
    path = expanded(dataset.repository if dataset else file.path)
    if dataset and not path.is_dir():
        return dataset.repository
    while not path.exists() and any(character in path.name for character in "*?["):
        path = path.parent
    name = path.name or path.absolute().name
    return name[: name.lower().rindex(format_of(path))] if format_of(path) in FORMATS else name
