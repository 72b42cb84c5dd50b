"""Warns of failed sessions, tools and scorers, and stops a run before it learns from too many of them."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

from configs.errors import LockstepError
from configs.schema import AgentConfig
from configs.sections import MODEL, ROLLOUT
from rollout.prompts import Row
from rollout.trajectory import Session
from trainer.collection.scored import ScoredSession
from trainer.collection.tool_watch import ToolWatch
from workers.decoding.requests import Drafts

logger = logging.getLogger("lockstep")

_MAX_BATCHES_WITHOUT_SCORE = 5
_NAMES_SHOWN = 5


class FailureWatch:
    def __init__(self, config: AgentConfig) -> None:
        self._config = config
        self._tools = ToolWatch()
        self._batches_without_score = 0

    def check_sessions(self, sessions: Sequence[tuple[Row, Session]], out_of: int) -> None:
        failed = [(row, session.error) for row, session in sessions if session.error]
        if failed:
            message = _describe_failures(failed, out_of)
            limit = self._config.max_failure_ratio
            if len(failed) > limit * out_of:
                raise LockstepError(f"{message}\nThat is more than {ROLLOUT}.agent.max_failure_ratio={limit:g}.")
            logger.warning(message)
        self._tools.check([session for _, session in sessions], self._config.max_tool_failure_ratio)

    def check_scores(self, sessions: Sequence[ScoredSession]) -> None:
        unscored = [scored for scored in sessions if not scored.score.applies]
        if unscored:
            origins = list(dict.fromkeys(scored.row.origin for scored in unscored))
            logger.warning(
                f"No reward applies to {len(unscored)} of {len(sessions)} sessions, since every function returned "
                f"None. They have no score, and are left out: {first_few(origins)}."
            )
        failed = [scored for scored in sessions if scored.score.error]
        if len(failed) == len(sessions):
            self._batches_without_score += 1
        else:
            self._batches_without_score = 0
        if not failed:
            return
        first = f"The first is {failed[0].row.origin}: {failed[0].score.error}"
        if self._batches_without_score == _MAX_BATCHES_WITHOUT_SCORE:
            raise LockstepError(
                f"Scoring failed for every session of {self._batches_without_score} batches in a row. {first}"
            )
        logger.warning(f"Scoring failed for {len(failed)} of {len(sessions)} sessions. {first}")


class DraftWatch:
    """Drafts that are never accepted change no result, so nothing else would show that they only cost time."""

    def __init__(self) -> None:
        self._has_warned = False

    def check(self, sessions: Sequence[ScoredSession], step: int) -> None:
        drafts = sum((scored.session.drafts for scored in sessions), Drafts())
        if drafts.accepted:
            self._has_warned = False
        elif drafts.proposed and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"Step {step}: none of {drafts.proposed:,} drafted tokens was accepted, so drafts only cost time. If "
                f"that lasts, look at the model's draft layers, or remove {MODEL}.mtp.enable_rollout."
            )


def first_few(names: Sequence[str]) -> str:
    more = ["..."] if len(names) > _NAMES_SHOWN else []
    return "; ".join([*names[:_NAMES_SHOWN], *more])


def _describe_failures(failed: Sequence[tuple[Row, str]], total: int) -> str:
    # Errors that differ only in their message count as one kind.
    kinds = [re.sub(r"(?ms)^([\w.]+): .*", r"\1", error) for _, error in failed]
    [(commonest, count)] = Counter(kinds).most_common(1)
    example_row, example_error = failed[kinds.index(commonest)]
    origins = list(dict.fromkeys(row.origin for row, _ in failed))
    return (
        f"{len(failed)} of {total} sessions failed: {first_few(origins)}.\n"
        f"The commonest error, {count} times, as for {example_row.origin}: the agent {example_error}"
    )
