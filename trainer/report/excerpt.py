"""The samples that a run keeps for its report, which then needs no dumps."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from configs.errors import LockstepError
from trainer.collection.collect import ScoredSession
from trainer.report.picking import MAX_SESSIONS, pick_groups, steps_in, thinned
from trainer.tracking.dumps import Dumper


def keep_excerpt(dumper: Dumper, folder: Path, step: int, sessions: Sequence[ScoredSession]) -> None:
    """A failure to write it stops nothing."""
    groups = defaultdict(list)
    for scored in sessions:
        groups[scored.session.id.uid].append(scored)
    picked = pick_groups(
        (uid, own[0].row.data_source, repr(own[0].row.messages), sum(each.score.value for each in own) / len(own))
        for uid, own in groups.items()
    )
    with contextlib.suppress(OSError, LockstepError):
        folder.mkdir(parents=True, exist_ok=True)
        dumper.write(folder, step, [scored for uid in picked for scored in groups[uid][:MAX_SESSIONS]])
        steps = steps_in(folder)
        for old in set(steps) - set(thinned([each for each in steps if each <= step])):
            (folder / f"{old}.jsonl").unlink()
