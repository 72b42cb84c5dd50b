"""The charts that the page opens with. Its search draws any other metric."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field


@dataclass(frozen=True)
class Chart:
    """`match` must match a metric's whole name, and its group `line` labels the line.

    If it has a group `subject`, such as a data source, each subject gets a chart and fills the title's braces.
    """

    section: str  # The id of an element of page.html.
    title: str
    match: str
    _: KW_ONLY
    note: str = ""
    main: str | None = None  # The line that stands out, and the only one when runs are compared.
    labels: Mapping[str, str] = field(default_factory=dict)  # Better names for lines.
    floor: float | None = None  # If a value is below it, the axis goes from here to 1.
    min_lines: int = 1
    share: bool = False  # In percent.
    stacks: bool = False
    bars: bool = False


_LENGTH_LIMIT = (
    '"At the length limit" counts the outputs that fill data.max_response_length, even if the last token ended the '
    "reply. The stop reason finish_length counts the sessions whose last reply was cut, which a turn's own limit or "
    "the context can do sooner."
)
_NO_GRADIENT = (
    "Their advantage was 0, as in a group of equal scores under GRPO, or they were not trained on. "
    "algorithm.curriculum.enable=true draws fewer such prompts."
)
_REVERSE_KL = "From the student to its teacher. Lower is better."
_SOURCE = r"data_source/(?!.*/reward_extra/)(?P<line>.*)"

CHARTS = [
    Chart("learning", "Validation loss", r"val/(?P<line>loss)"),
    Chart("learning", "Training loss", r"train/(?P<line>loss)"),
    Chart("learning", "Validation, {}", r"val-core/(?P<subject>.*/reverse_kl)/(?P<line>mean@\d+)", note=_REVERSE_KL),
    Chart("learning", "Training reverse KL", r"distillation/(?P<line>reverse_kl)", note=_REVERSE_KL),
    Chart(
        "learning",
        "Validation, {}",
        r"val-core/(?P<subject>.*)(?<!/reverse_kl)/(?P<line>(?:mean|pass|majority)@\d+)",
    ),
    Chart("learning", "Training reward", r"critic/score/(?P<line>mean|max|min)", main="mean"),
    Chart("learning", "Distillation loss", r"distillation/(?P<line>loss|abs_loss)", main="loss"),
    Chart(
        "learning",
        "Agreement on the teacher's top tokens",
        r"distillation/(?P<line>student_mass|teacher_mass|overlap_ratio)",
        share=True,
    ),
    Chart("learning", "Entropy", r"actor/(?P<line>entropy)"),
    Chart("learning", "Groups whose rewards are all equal", r"reward/(?P<line>uniform_group_ratio)", share=True),
    Chart("learning", "Policy loss", r"actor/(?P<line>pg_loss)"),
    Chart("learning", "Actions that were clipped", r"actor/(?P<line>pg_clipfrac|pg_clipfrac_lower)", share=True),
    Chart("learning", "KL to the reference", r"actor/(?P<line>kl_loss|reward_kl_penalty)"),
    Chart("learning", "KL within a step", r"actor/(?P<line>ppo_kl)"),
    Chart("learning", "KL between engine and trainer", r"rollout_corr/(?P<line>k3_kl)"),
    Chart("learning", "Age of the oldest token", r"training/off_policy/trajectory_staleness_worst/(?P<line>mean|max)"),
    Chart("learning", "Gradient norm", r"(?P<line>actor|critic|train)/grad_norm"),
    Chart("learning", "Learning rate", r"(?P<line>actor|critic|train)/lr"),
    Chart(
        "learning",
        "Concentration of the experts' load",
        r"actor/moe/concentration/(?P<line>max|avg)",
        note="Over the layers. It is 0 for an even load, and 1 if every token goes to the same experts.",
        main="max",
    ),
    Chart("learning", "Router losses", r"actor/(?P<line>moe_aux_loss|moe_z_loss)"),
    Chart("learning", "Value loss", r"critic/(?P<line>vf_loss)"),
    Chart("learning", "Variance that the critic explains", r"critic/(?P<line>vf_explained_var)", floor=-1),
    Chart(
        "prompts",
        "Generated tokens that gave no gradient",
        r"training/(?P<line>no_gradient_token_ratio)",
        note=_NO_GRADIENT,
        share=True,
    ),
    Chart("prompts", "Prompts so far that are solved", r"ledger/(?P<line>always|never|newly)_solved"),
    Chart("prompts", "Draws that the curriculum replaced", r"curriculum/(?P<line>replaced_ratio)", share=True),
    Chart("sources", "Training reward", f"{_SOURCE}/score/mean", min_lines=2),
    Chart("sources", "Groups whose rewards are all equal", f"{_SOURCE}/uniform_group_ratio", min_lines=2, share=True),
    Chart("sources", "Response length in tokens", f"{_SOURCE}/response_length/mean", min_lines=2),
    Chart("sources", "Sessions in the batch", f"{_SOURCE}/sessions", min_lines=2),
    Chart("sessions", "Response length in tokens", r"response_length/(?P<line>mean|max|min)", main="mean"),
    Chart("sessions", "Stop reasons", r"rollout/stop_reason/(?P<line>.*)/ratio", stacks=True, share=True),
    Chart("sessions", "Turns", r"rollout/num_turn/(?P<line>p\d+|max)", main="p50"),
    Chart(
        "sessions",
        "Truncated or failed",
        r"(?P<line>response_length|rollout|reward)/(?:clip_ratio|failed/ratio)",
        labels={"response_length": "at the length limit", "rollout": "session failed", "reward": "scoring failed"},
        note=_LENGTH_LIMIT,
        share=True,
    ),
    Chart("tools", "Calls per session", r"tool/(?P<line>.*)/calls_per_session"),
    Chart("tools", "Calls that failed", r"tool/(?P<line>.*)/failed/ratio", share=True),
    Chart(
        "time",
        "Seconds per step, without validation",
        r"timing_s/(?!step$|testing$)(?P<line>.*)",
        stacks=True,
        bars=True,
    ),
    Chart("time", "Tokens per second and device", r"perf/(?P<line>throughput)"),
    Chart("time", "Tokens per step", r"train/(?P<line>global_tokens)"),
    Chart("time", "Sequential decoding steps", r"rollout/(?P<line>decoding_steps)"),
    Chart("time", "Share of generation spent on the last tenth", r"perf/(?P<line>long_tail_ratio)", share=True),
    Chart("time", "Drafted tokens that were accepted", r"rollout/(?P<line>spec_accept_rate)", share=True),
    Chart("time", "Tokens that sharing saved", r"perf/(?P<line>shared_token_ratio)", share=True),
    Chart("time", "Share of the devices' FLOP/s", r"perf/mfu/(?P<line>.*)", share=True),
]
# One for each reward component or extra, with the lines of `lines_of_extras`.
EXTRAS = Chart("rewards", "{}", "")
