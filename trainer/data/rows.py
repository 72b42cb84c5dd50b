"""Loads a split's checked rows, and drops or refuses the ones that are too long."""

import dataclasses
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from configs.errors import LockstepError
from configs.schema import DataConfig
from rollout.prompts import PromptRenderer, Row, Schemas
from trainer.data.columns import problem_of_entry, to_row, warn_of_answered_prompts, warn_of_empty_fields
from trainer.data.dialogues import LeftOut, to_dialogue
from trainer.data.entries import Entry
from trainer.data.holdout import hold_out
from trainer.data.images import warn_of_unread_images
from trainer.data.limits import MAX_EXTRA_INFO_FIELDS, BadRow
from trainer.data.problems import BadRows
from trainer.data.reading.files import Record, read_entries
from workers.tokens.arrays import Ints

logger = logging.getLogger("lockstep")

Split = Literal["train", "val"]
RecordSource = Callable[[Sequence[str], int, str], Iterable[Record]]  # Of the files, the row cap and the key.

_TOKENIZED_AT_ONCE = 256


class Fitted(NamedTuple):
    rows: list[Row]
    lengths: Ints  # Of every prompt, before any was dropped or cut. That of a huge one is a lower bound.


def load_with_holdout(config: DataConfig, as_dialogues: bool = False) -> dict[Split, list[Row]]:
    """Both splits, from one reading of the training files. The caps come after, so they move no row across."""
    rows = _read(config, "train", None, as_dialogues)
    gaps = _extra_info_gaps(rows)
    train, val = hold_out(rows, config.val_holdout, config.val_holdout_seed)
    return {
        "train": _with_gaps_filled(_capped(train, "train", config), gaps),
        "val": _with_gaps_filled(_capped(val, "val", config), gaps),
    }


def load_rows(
    config: DataConfig, split: Split, source: RecordSource | None = None, as_dialogues: bool = False
) -> list[Row]:
    """`source` replaces the file readers, and applies the cap itself."""
    if config.holds_out:
        return load_with_holdout(config, as_dialogues)[split]
    rows = _read(config, split, source, as_dialogues)
    gaps = _extra_info_gaps(rows)
    return _with_gaps_filled(rows if source else _capped(rows, split, config), gaps)


def _read(config: DataConfig, split: Split, source: RecordSource | None, as_dialogues: bool) -> list[Row]:
    key = f"data.{split}_files"
    files = config.train_files if split == "train" else config.val_files
    if not files:
        return []
    names = tuple(map(str, files))
    entries = [Entry.of(file, config, f"{key}.{place}") for place, file in enumerate(files)]
    problems = BadRows(key)
    records = source(names, _cap(config, split), key) if source else read_entries(files, key, problems)
    rows_by_entry: list[list[Row]] = [[] for _ in entries]
    read = to_dialogue if as_dialogues else to_row
    left_out: Counter[str] = Counter()
    for record in records:
        try:
            rows_by_entry[record.file].append(read(record, entries[record.file]))
        except LeftOut as reason:
            left_out[str(reason)] += 1
        except BadRow as error:
            problems.add(record.file, f"{record.origin}: {error}")
    for place, own_rows in enumerate(rows_by_entry):
        warn_of_empty_fields(own_rows, entries[place])
        if not as_dialogues:
            warn_of_answered_prompts(own_rows)
        warn_of_unread_images(own_rows, entries[place].config.image_key)
        if own_rows and (problem := problem_of_entry(own_rows, entries[place])):
            problems.add(place, problem)
    problems.raise_any()
    reasons = "".join(f" Left out {count:,} row(s) that {reason}." for reason, count in left_out.items())
    if not any(rows_by_entry):
        raise LockstepError(f"{key}: the data set made from {', '.join(names)} has no rows.{reasons}")
    if left_out:
        logger.info(f"{key} has {sum(map(len, rows_by_entry)):,} row(s) to learn from.{reasons}")
    return list(itertools.chain.from_iterable(rows_by_entry))


def _cap(config: DataConfig, split: Split) -> int:
    return config.train_max_samples if split == "train" else config.val_max_samples


def _capped(rows: list[Row], split: Split, config: DataConfig) -> list[Row]:
    cap = _cap(config, split)
    if not 0 < cap < len(rows):
        return rows
    if not config.shuffle:
        return rows[:cap]
    seed = config.val_holdout_seed if split == "val" and config.holds_out else config.seed
    chosen = np.random.default_rng(seed).permutation(len(rows))[:cap]
    return [rows[index] for index in sorted(chosen)]


def _with_gaps_filled(rows: list[Row], gaps: dict[str, None]) -> list[Row]:
    def filled(row: Row) -> Row:
        if len(row.extra_info) == len(gaps):
            return row
        return dataclasses.replace(row, extra_info={**gaps, **row.extra_info})

    return list(map(filled, rows))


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
    rows: Sequence[Row], renderer: PromptRenderer, tools_of: Callable[[Row], Schemas], drop_overlong: bool, key: str
) -> Fitted:
    """Renders every row now, so that one that cannot be used stops the run at its start."""
    limit = renderer.format.max_length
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
                if row.pictures:  # They may leave no room for any text.
                    renderer.ids(row, tools_of(row))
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
