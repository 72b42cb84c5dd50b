"""Loads a split's checked rows, and drops or refuses the ones that are too long."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from configs.errors import LockstepError
from configs.schema import DataConfig
from rollout.prompts import PromptRenderer, Row, Schemas
from trainer.data.columns import to_row
from trainer.data.files import Record, read_entries
from trainer.data.limits import MAX_EXTRA_INFO_FIELDS, BadRow
from trainer.data.problems import BadRows
from workers.tokens.arrays import Ints

logger = logging.getLogger("lockstep")

Split = Literal["train", "val"]
RecordSource = Callable[[Sequence[str], int, str], Iterable[Record]]  # Of the files, the row cap and the key.

_TOKENIZED_AT_ONCE = 256


class Fitted(NamedTuple):
    rows: list[Row]
    lengths: Ints  # Of every prompt, before any was dropped or cut. That of a huge one is a lower bound.


def load_rows(config: DataConfig, split: Split, source: RecordSource | None = None) -> list[Row]:
    """`source` replaces the file readers, and applies the cap itself."""
    is_train = split == "train"
    key = f"data.{split}_files"
    files = config.train_files if is_train else config.val_files
    cap = config.train_max_samples if is_train else config.val_max_samples
    if not files:
        return []
    problems = BadRows(key)
    records = source(files, cap, key) if source else read_entries(files, key, problems)
    rows = []
    for record in records:
        try:
            rows.append(to_row(record, config))
        except BadRow as error:
            problems.add(record.file, f"{record.origin}: {error}")
    problems.raise_any()
    if not rows:
        raise LockstepError(f"{key}: the data set made from {', '.join(files)} has no rows.")
    gaps = _extra_info_gaps(rows)
    if not source and 0 < cap < len(rows):
        rows = _capped(rows, cap, config)
    return [_with_gaps_filled(row, gaps) for row in rows]


def _capped(rows: list[Row], cap: int, config: DataConfig) -> list[Row]:
    if not config.shuffle:
        return rows[:cap]
    chosen = np.random.default_rng(config.seed).permutation(len(rows))[:cap]
    return [rows[index] for index in sorted(chosen)]


def _with_gaps_filled(row: Row, gaps: dict[str, None]) -> Row:
    if len(row.extra_info) == len(gaps):
        return row
    return dataclasses.replace(row, extra_info={**gaps, **row.extra_info})


def _extra_info_gaps(rows: Sequence[Row]) -> dict[str, None]:
    """As in verl, a field of extra_info that a row lacks is None, whichever file has it."""
    gaps: dict[str, None] = {}
    for row in rows:
        gaps |= dict.fromkeys(row.extra_info)
        if len(gaps) > MAX_EXTRA_INFO_FIELDS:
            raise LockstepError(
                f"{row.origin}: by this row, extra_info has more than {MAX_EXTRA_INFO_FIELDS:,} different fields. "
                "Move those whose names vary from row to row into one field."
            )
    return gaps


def fit_to_length(
    rows: Sequence[Row], renderer: PromptRenderer, tools_of: Callable[[Row], Schemas], drop_overlong: bool, split: Split
) -> Fitted:
    """Renders every row now, so that one that cannot be used stops the run at its start."""
    limit = renderer.format.max_length
    key = f"data.{split}_files"
    problems = BadRows(key)
    within_limit = []
    overlong = []
    lengths = []
    for row, length in _lengths(rows, renderer, tools_of, problems):
        lengths.append(length)
        if length <= limit:
            within_limit.append(row)
            continue
        overlong.append(row)
        if not drop_overlong:
            try:
                renderer.check_length(row, length)
            except LockstepError as error:
                problems.add(row.file, str(error))
    problems.raise_any()
    usable = within_limit if drop_overlong else list(rows)
    if overlong and not usable:
        raise LockstepError(f"{key}: every prompt is over {limit} tokens. Raise {renderer.format.limit_key}.")
    if overlong:
        action = "dropped" if drop_overlong else f"truncated ({renderer.format.truncation})"
        examples = "; ".join(row.origin for row in overlong[:3])
        if len(overlong) > 3:
            examples += "; ..."
        logger.warning(f"{key}: {action} {len(overlong)} of {len(rows)} prompts over {limit} tokens: {examples}")
    return Fitted(usable, np.array(lengths, np.int64))


def _lengths(
    rows: Sequence[Row], renderer: PromptRenderer, tools_of: Callable[[Row], Schemas], problems: BadRows
) -> Iterator[tuple[Row, int]]:
    """Of the rows that can be rendered. A batch that fails is gone through row by row, to name each bad one."""
    for start in range(0, len(rows), _TOKENIZED_AT_ONCE):
        batch = rows[start : start + _TOKENIZED_AT_ONCE]
        try:
            ids = renderer.whole_ids_of([(row, tools_of(row)) for row in batch], abridge=True)
            yield from zip(batch, map(len, ids), strict=True)
        except LockstepError as error:
            if len(batch) == 1:
                problems.add(batch[0].file, str(error))
            else:
                for row in batch:
                    yield from _lengths([row], renderer, tools_of, problems)
