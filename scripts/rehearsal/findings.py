"""What a part of the rehearsal reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    subject: str
    figure: str
    is_fault: bool


def within(subject: str, error: float, limit: float) -> Finding:
    return Finding(subject, f"error {error:.2g}, limit {limit:.2g}", not error <= limit)  # NaN is a fault.
