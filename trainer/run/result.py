"""What `train` gives back."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Result:
    folder: Path  # It holds the checkpoints, metrics.jsonl and report.html.
    # One flat dict for each logged step, with its number as `step`. A value that was not finite is None.
    metrics: list[dict[str, float]] = field(repr=False)
