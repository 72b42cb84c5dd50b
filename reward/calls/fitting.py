"""Holds what each function asks for against the rows that it will score."""

import difflib
import logging
from collections.abc import Mapping, Sequence

from configs.components import Component
from configs.errors import Findings, LockstepError
from reward.calls.arguments import ROW_NAMES, Caller
from reward.calls.signature import BATCH_NAMES, MODEL_NAMES, SESSION_NAMES, TRL_NAMES, VERL_NAMES, Signature
from reward.functions import Traits
from reward.plan import RewardPlan
from rollout.prompts import Row

logger = logging.getLogger("lockstep")

_OFFERED = {"sample": VERL_NAMES, "batch": BATCH_NAMES, "trl": (*TRL_NAMES, *ROW_NAMES)}


def check_functions(plan: RewardPlan, traits: Mapping[str, Traits], rows: Sequence[Row]) -> None:
    """A function shows its parameters only once it is imported."""
    findings = Findings()
    for component in plan.function_components:
        covered = [row for row in rows if plan.covers(component, row)]
        if covered:
            caller = plan.caller(component, traits)
            findings.attempt(_check_ground_truth, component, caller, covered)
            findings.attempt(_check_columns, component, caller, covered)
            _warn_of_defaults(component, caller)
    findings.raise_any()


def hint_if_opaque(component: Component, signature: Signature) -> str:
    """A function that has only `**kwargs`, as many decorators do, is taken for one of verl's."""
    if signature.style == "trl" or signature.names or component.scorer:
        return ""
    return f"\nIf {component.title} is written for TRL, set {component.key('function')}.signature=trl."


def _check_ground_truth(component: Component, caller: Caller, rows: Sequence[Row]) -> None:
    signature = caller.signature
    is_read = signature.takes_from_sample("ground_truth")
    if signature.style == "trl":
        is_read = "ground_truth" in signature.required and "ground_truth" not in caller.columns
    if not is_read:
        return
    for row in rows:
        if row.ground_truth_problem:
            raise LockstepError(f"{row.origin}: {row.ground_truth_problem}{hint_if_opaque(component, signature)}")


def _check_columns(component: Component, caller: Caller, rows: Sequence[Row]) -> None:
    signature = caller.signature
    offered = [*_OFFERED[signature.style], *SESSION_NAMES, *MODEL_NAMES]
    for name in sorted(signature.required.difference(offered)):
        lacking = [row for row in rows if name not in row.columns]
        if len(lacking) == len(rows):
            columns = list(rows[0].columns)
            similar = difflib.get_close_matches(name, [*columns, *offered], n=1)
            hint = f" Did you mean {similar[0]}?" if similar else ""
            raise LockstepError(
                f"{rows[0].origin}: {component.title} has the parameter {name}, but no row that it scores has such a "
                f"column; this one has {columns!r:.300}.{hint} Rename one of the two, or set "
                f"{component.key('function')}.reward_kwargs.{name}."
            )
        if lacking:
            logger.warning(
                f"{len(lacking)} of {len(rows)} rows have no column {name}, first {lacking[0].origin}. "
                f"For them, {component.title} gets None."
            )


def _warn_of_defaults(component: Component, caller: Caller) -> None:
    unpassed = {*SESSION_NAMES, *caller.columns}.difference(caller.passed_columns, _OFFERED[caller.signature.style])
    for name in sorted(caller.signature.defaulted & unpassed):
        whose = "session's" if name in SESSION_NAMES else "row's"
        logger.warning(
            f"In {component.title}, the parameter {name} has a default, and keeps it. "
            f"To get the {whose} {name}, remove the default or make it None."
        )
