"""The samples that a run keeps for its report, which then needs no dumps."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from configs.errors import LockstepError
from trainer.collection.scored import ScoredSession
from trainer.data.images import DUMPED_IMAGES
from trainer.report.picking import MAX_SESSIONS, GroupSummary, pick_groups, steps_in, thinned
from trainer.tracking import image_files
from trainer.tracking.dumps import Dumper


def keep_excerpt(dumper: Dumper, folder: Path, step: int, sessions: Sequence[ScoredSession]) -> None:
    """A failure to write it stops nothing."""
    groups = defaultdict(list)
    for scored in sessions:
        groups[scored.session.id.uid].append(scored)
    shown = []
    for uid in pick_groups(_summary(uid, group) for uid, group in groups.items()):
        shown += groups[uid][:MAX_SESSIONS]
    with contextlib.suppress(OSError, LockstepError):
        folder.mkdir(parents=True, exist_ok=True)
        dumper.write(folder, step, shown)
        _thin_out(folder, step)


def _summary(uid: str, group: Sequence[ScoredSession]) -> GroupSummary:
    row = group[0].row
    mean_score = sum(scored.score.value for scored in group) / len(group)
    return GroupSummary(uid, row.data_source, repr(row.messages), mean_score)


def _thin_out(folder: Path, latest_step: int) -> None:
    """Later steps are an earlier run's, and go too."""
    stored = steps_in(folder)
    wanted = thinned([step for step in stored if step <= latest_step])
    for step in set(stored) - set(wanted):
        (folder / f"{step}.jsonl").unlink()
    if set(stored) != set(wanted) and (folder / DUMPED_IMAGES).is_dir():
        named = image_files.named_in(folder / f"{step}.jsonl" for step in wanted)
        for path in (folder / DUMPED_IMAGES).iterdir():
            if path.name not in named:
                path.unlink()
