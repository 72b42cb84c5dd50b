"""A published set of questions and worked answers, from the Hub or from local files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from configs.errors import LockstepError
from trainer.data.reading.files import read_records
from trainer.prepare.rows import asking, write_rows


@dataclass(frozen=True)
class Published:
    hub_name: str  # Its repository is also the data source.
    columns: tuple[str, str]  # Of the question and the worked answer.
    instruction: str
    final_answer: Callable[[str], str | None]

    def make(self, folder: Path, **files: str) -> None:
        """`files` are by split, and take the Hub's place."""
        data_source = self.hub_name.partition(":")[0]
        sources = files or {split: f"{self.hub_name}@{split}" for split in ("train", "test")}
        for split, source in sources.items():
            key = f"--{split}" if files else "data.prepare"
            write_rows(folder / f"{split}.jsonl", data_source, self._rows(source, key))

    def _rows(self, source: str, key: str) -> Iterator[tuple[Any, str]]:
        for record in read_records(source, key):
            question, worked = (record.columns.get(name) for name in self.columns)
            if not isinstance(question, str) or not isinstance(worked, str):
                raise LockstepError(
                    f"{record.origin}: it needs text in {' and '.join(self.columns)}, but has {list(record.columns)}. "
                    "A file with prompt and reward_model columns needs no preparing."
                )
            truth = self.final_answer(worked)
            if not truth:
                raise LockstepError(
                    f"{record.origin}: its {self.columns[1]} has no final answer. Mend or remove the row."
                )
            yield asking(f"{question} {self.instruction}"), truth
