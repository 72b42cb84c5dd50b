"""Stops a run that has ceased to learn because its updates are skipped."""

from collections import Counter

from configs.errors import LockstepError
from trainer.step_log import StepLog


class SkipWatch:
    def __init__(self, limit: int, last_step: int) -> None:
        self._limit = limit
        self._last_step = last_step
        self._in_a_row: Counter[str] = Counter()  # By role.

    def check(self, log: StepLog) -> None:
        for role in ("actor", "critic"):
            # The norm is a mean over the applied updates. If it is 0 they had no advantage, which shows nothing.
            if log.metrics.get(f"{role}/grad_norm"):
                self._in_a_row[role] = 0
            elif log.metrics.get(f"{role}/skipped_updates"):
                self._in_a_row[role] += 1
            count = self._in_a_row[role]
            if count >= self._limit:
                raise LockstepError(
                    f"{_describe(role, log.step, count)} To go on for longer, raise trainer.max_skipped_steps."
                )
            if count == log.step == self._last_step:
                raise LockstepError(f"{_describe(role, log.step, count)} That was the whole run.")


def _describe(role: str, step: int, count: int) -> str:
    return (
        f"Step {step}: the {role} has learnt nothing for {count} step(s), because its updates were skipped. The "
        "warnings above say why. For non-finite gradients, check the scale of the rewards, the learning rate and any "
        "loss of your own. For updates without tokens, see why sessions are dropped or rejected."
    )
