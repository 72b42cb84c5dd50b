"""The verdicts of a run's own start-up checks, as findings."""

from collections.abc import Iterator

from trainer.doctor.job import Finding, Status
from workers.checks.verdict import Part, Verdict
from workers.roles.roster import Roles

_ONLY_ON_GPUS = (Part.FUSED_HEAD, Part.COMPILED_LAYERS, Part.DEVICE_NOISE, Part.GRAPHS)


def fast_part_findings(roles: Roles) -> Iterator[Finding]:
    """One for each part and kind of device. Training and decoding may each have checked the same part."""
    verdicts = roles.checks.verdicts
    if not roles.actor.fast_paths.packing:
        batches = roles.actor.fast_paths.plain_batches
        yield Finding(Status.FELL_BACK, "Packing", f"the actor takes the plain path, {batches}")
    for part in Part:
        own = [verdict for verdict in verdicts if verdict.part is part]
        for kind in dict.fromkeys(verdict.device_kind for verdict in own):
            on_this_kind = [verdict for verdict in own if verdict.device_kind == kind]
            yield _finding(max(on_this_kind, key=_severity))
        if not own and part in _ONLY_ON_GPUS:
            is_on_gpu = roles.actor.pool.device_type == "cuda"
            yield Finding(
                Status.SKIPPED, _subject(part), "the run does not use it here" if is_on_gpu else "needs a GPU"
            )


def _severity(verdict: Verdict) -> tuple[bool, float]:
    return bool(verdict.problem), verdict.error


def _subject(part: Part) -> str:
    return part.title[0].upper() + part.title[1:]


def _finding(verdict: Verdict) -> Finding:
    part = verdict.part
    kind = verdict.device_kind
    if verdict.problem:
        return Finding(Status.FELL_BACK, _subject(part), f"to {part.fall_back}, since on {kind} {verdict.problem}")
    return Finding(Status.PASSED, _subject(part), f"relative error {verdict.error:.1e} on {kind}")
