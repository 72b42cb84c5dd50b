"""Stops a run that has ceased to learn because its updates are skipped."""

from trainer.checkpoints.rescue import Futile
from trainer.step_log import StepLog


class SkipWatch:
    def __init__(self, limit: int, last_step: int, in_a_row: dict[str, int]) -> None:
        """`in_a_row` is by role, and is changed in place: it is the learner's, which a checkpoint holds."""
        self._limit = limit
        self._last_step = last_step
        self._in_a_row = in_a_row
        self._just_skipped: set[str] = set()

    def count(self, log: StepLog) -> None:
        """Call it before the step is saved."""
        self._just_skipped.clear()
        for role in ("actor", "critic"):
            # The norm is a mean over the applied updates. If it is 0 they had no advantage, which shows nothing.
            if log.metrics.get(f"{role}/grad_norm"):
                self._in_a_row.pop(role, None)
            elif log.metrics.get(f"{role}/skipped_updates"):
                self._in_a_row[role] = self._in_a_row.get(role, 0) + 1
                self._just_skipped.add(role)

    def has_failed(self, step: int) -> bool:
        return self._problem(step) is not None

    def check(self, step: int) -> None:
        if problem := self._problem(step):
            raise Futile(problem)

    def _problem(self, step: int) -> str | None:
        is_last = step == self._last_step
        for role, count in self._in_a_row.items():
            if is_last and count == step:
                return f"{_describe(role, step, count)} That was the whole run."
            # A resumed run is over the limit from its start, and may have been mended.
            if count >= self._limit and (is_last or role in self._just_skipped):
                return f"{_describe(role, step, count)} To go on for longer, raise trainer.max_skipped_steps."
        return None


def _describe(role: str, step: int, count: int) -> str:
    return (
        f"Step {step}: the {role} has learnt nothing for {count} step(s), because its updates were skipped. The "
        "warnings above say why. For non-finite gradients, check the scale of the rewards, the learning rate and any "
        "loss of your own. For updates without tokens, see why sessions are dropped or rejected."
    )
