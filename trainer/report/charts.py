"""Which metrics the page draws, and in which chart. Only these are written into it."""

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Chart:
    section: str  # The id of an element of page.html.
    title: str
    match: str  # Python and JavaScript both read it. Its first group names the line.
    _: KW_ONLY
    main: str | None = None  # The line that stands out, and the only one when runs are compared.
    labels: Mapping[str, str] | None = None  # Better names for lines.
    floor: float | None = None  # If a value is below it, the axis goes from here to 1.
    names_lines: bool = False  # It has a legend even for one line.
    share: bool = False  # In percent.
    peaks: bool = False  # Joined steps show their largest value.
    stacks: bool = False
    bars: bool = False


CHARTS = [
    Chart("learning", "Validation", r"^val-core/(.*/(?:mean|pass)@\d+)$", names_lines=True),
    Chart("learning", "Training reward", r"^critic/score/(mean|max|min)$", main="mean"),
    Chart("learning", "Entropy", r"^actor/(entropy)$"),
    Chart("learning", "Groups whose rewards are all equal", r"^reward/(uniform_group_ratio)$", share=True),
    Chart("learning", "KL to the reference", r"^actor/(kl_loss|reward_kl_penalty)$"),
    Chart("learning", "KL within a step", r"^actor/(ppo_kl)$"),
    Chart("learning", "KL between engine and trainer", r"^rollout_corr/(k3_kl)$"),
    Chart("learning", "Gradient norm", r"^(actor|critic)/grad_norm$", peaks=True),
    Chart("learning", "Variance that the critic explains", r"^critic/(vf_explained_var)$", floor=-1),
    Chart("sessions", "Response length in tokens", r"^response_length/(mean|max|min)$", main="mean"),
    Chart("sessions", "Stop reasons", r"^rollout/stop_reason/(.*)/ratio$", stacks=True, share=True),
    Chart("sessions", "Turns", r"^rollout/num_turn/(p\d+|max)$", main="p50"),
    Chart(
        "sessions",
        "Truncated or failed",
        r"^(response_length|rollout|reward)/(?:clip_ratio|failed/ratio)$",
        labels={"response_length": "at the length limit", "rollout": "session failed", "reward": "scoring failed"},
        share=True,
    ),
    Chart("time", "Seconds per step, without validation", r"^timing_s/(?!step$|testing$)(.*)$", stacks=True, bars=True),
    Chart("time", "Tokens that sharing saved", r"^perf/(shared_token_ratio)$", share=True),
    Chart("time", "Share of the devices' FLOP/s", r"^perf/mfu/(.*)$", share=True),
]
# The page makes one chart for each reward component or extra that these find.
_EXTRAS = {"training": r"^reward_extra/(.*)/mean$", "validation": r"^val-(?:aux|core)/(.*)/mean@\d+$"}
_STEP_TIME = r"^timing_s/step$"  # For a headline, and to tell training steps from the others.
_DRAWN = re.compile("|".join([*(chart.match for chart in CHARTS), *_EXTRAS.values(), _STEP_TIME]))


def is_drawn(metric: str) -> bool:
    return _DRAWN.match(metric) is not None


def chart_data() -> dict[str, Any]:
    """As charts.js reads it."""
    return {"charts": [asdict(chart) for chart in CHARTS], "extras": _EXTRAS}
