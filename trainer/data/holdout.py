"""Keeps validation apart from training: holds rows out, and finds the prompts that are in both sets.

Two rows have the same prompt if their own text is the same, whatever template, suffix or system prompt is around it,
or if their messages are, and they have the same images. White space does not count, and nor does the ground truth.
Where all rows of an entry have one text, an environment or a tool makes the task of a row's columns, and so they count
too.
"""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from configs.errors import LockstepError
from rollout.content import described
from rollout.content import text_of as text_in
from rollout.prompts import Row, canonical

logger = logging.getLogger("lockstep")

_NAMED = 5


class _Identity:
    """The two texts by which rows are compared."""

    def __init__(self, *row_sets: Sequence[Row]) -> None:
        self._stock_questions: set[tuple[str, ...]] = {()}
        for rows in row_sets:
            questions_by_file = defaultdict(list)
            for row in rows:
                questions_by_file[row.file].append(row.question)
            for questions in questions_by_file.values():
                if questions.count(questions[0]) == len(questions) > 1:
                    self._stock_questions.add(questions[0])

    def question(self, row: Row) -> str:
        return self._joined(row.question, row) if row.question else self.text(row)

    def text(self, row: Row) -> str:
        return self._joined((described(message["content"]) for message in row.messages), row)

    def _joined(self, texts: Iterable[str], row: Row) -> str:
        joined = "\n".join(" ".join(text.split()) for text in texts)
        return joined + canonical(row.columns).decode() if row.question in self._stock_questions else joined


def hold_out(rows: Sequence[Row], size: float, seed: int) -> tuple[list[Row], list[Row]]:
    """The training and the validation rows, each in their order. `size` is a share or a count.

    A hash of its own text decides a row's turn. So the choice survives another order or format of the file, and
    another wording of the template, and a larger size only adds to it.
    """
    wanted = int(size) if size >= 1 else max(1, round(size * len(rows)))
    identity = _Identity(rows)
    turns = [_turn(identity.question(row), seed) for row in rows]
    chosen = _chosen_turns(rows, turns, wanted)
    chosen_texts = {identity.text(row) for row, turn in zip(rows, turns, strict=True) if turn in chosen}
    train: list[Row] = []
    val: list[Row] = []
    for row, turn in zip(rows, turns, strict=True):
        side = val if turn in chosen or identity.text(row) in chosen_texts else train
        side.append(row)
    if not train:
        raise LockstepError(
            f"data.val_holdout={size:g} leaves nothing to train on: there are {len(rows):,} row(s), with "
            f"{len(set(turns)):,} different prompt(s), and equal prompts stay together. "
            "Lower it, or set data.val_files."
        )
    copies = f" They have {len(chosen):,} different prompt(s)." if len(chosen) < len(val) else ""
    logger.info(f"data.val_holdout: {len(val):,} of {len(rows):,} rows are held out for validation.{copies}")
    return train, val


def _turn(question: str, seed: int) -> bytes:
    text = f"{seed}\n{question}"
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=12).digest()


def _chosen_turns(rows: Sequence[Row], turns: Sequence[bytes], wanted: int) -> set[bytes]:
    """Each entry of the list of files gives its share, so that a small one is validated too."""
    copies_by_file: dict[int, Counter[bytes]] = defaultdict(Counter)
    for row, turn in zip(rows, turns, strict=True):
        copies_by_file[row.file][turn] += 1
    quotas = _quotas([copies.total() for copies in copies_by_file.values()], wanted)
    chosen: set[bytes] = set()
    for copies, quota in zip(copies_by_file.values(), quotas, strict=True):
        for turn in sorted(copies):
            if quota <= 0:
                break
            chosen.add(turn)
            quota -= copies[turn]
    return chosen


def _quotas(sizes: Sequence[int], wanted: int) -> list[int]:
    """By the largest remainder."""
    total = sum(sizes)
    quotas = [wanted * size // total for size in sizes]
    by_remainder = sorted(range(len(sizes)), key=lambda place: -(wanted * sizes[place] % total))
    for place in by_remainder[: wanted - sum(quotas)]:
        quotas[place] += 1
    return quotas


@dataclass(frozen=True)
class Overlap:
    pairs: list[tuple[Row, Row]]  # A validation row, and the first training row with its prompt.
    val_count: int

    @classmethod
    def of(cls, train: Sequence[Row], val: Sequence[Row]) -> "Overlap":
        twins: dict[int, Row] = {}  # By the validation row's place.
        identity = _Identity(train, val)
        for text_of in (identity.question, identity.text):
            places_by_text = defaultdict(list)
            for place, row in enumerate(val):
                places_by_text[text_of(row)].append(place)
            for row in train if places_by_text else ():
                for place in places_by_text.pop(text_of(row), ()):
                    twins.setdefault(place, row)
        return cls([(val[place], twins[place]) for place in sorted(twins)], len(val))

    def __bool__(self) -> bool:
        return bool(self.pairs)

    @property
    def summary(self) -> str:
        return f"{len(self.pairs):,} of {self.val_count:,} validation rows have a prompt that is also trained on"

    def __str__(self) -> str:
        lines = [f"{self.summary}, so their scores may be too high:"]
        for row, twin in self.pairs[:_NAMED]:
            lines.append(f"{row.origin} and {twin.origin}: {text_in(row.messages[-1])!r:.80}")
        if len(self.pairs) > _NAMED:
            lines.append(f"... and {len(self.pairs) - _NAMED:,} more.")
        return "\n  ".join(lines)
