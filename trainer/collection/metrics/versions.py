"""How stale a batch's tokens are, and how its drafts fared, under verl's names."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from trainer.collection.scored import ScoredSession
from trainer.step_log import Metrics, spread


def off_policy_metrics(sessions: Sequence[ScoredSession], step: int) -> Metrics:
    """In weight versions, for each session that sampled a token. The current weights have version `step - 1`."""
    versions = [scored.session.weight_versions for scored in sessions if scored.session.weight_versions]
    if not versions:
        return {}
    oldest, newest = np.array(versions).T
    return (
        spread("training/off_policy/trajectory_spans", newest - oldest + 1)
        | spread("training/off_policy/trajectory_staleness", step - 1 - newest)
        | spread("training/off_policy/trajectory_staleness_worst", step - 1 - oldest)
    )


def draft_metrics(sessions: Sequence[ScoredSession]) -> Metrics:
    """Means over the sessions that had a draft."""
    drafts = [scored.session.drafts for scored in sessions if scored.session.drafts.proposed]
    if not drafts:
        return {}
    return {
        "rollout/spec_accept_rate": fmean(each.accepted / each.proposed for each in drafts),
        "rollout/spec_accept_length": fmean(1 + each.accepted / max(each.checks, 1) for each in drafts),
    }
