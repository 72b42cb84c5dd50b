"""The report, in Markdown that also reads well on a terminal."""

from collections import Counter
from collections.abc import Sequence

from configs.user_text import printable
from trainer.doctor.job import Outcome, Status

_HEADER = ("Result", "Check", "What")


def render(outcomes: Sequence[Outcome]) -> str:
    """The table, and below it more about each check that had a fault."""
    text = "\n\n".join([_table(outcomes), *_faults(outcomes), _totals(outcomes)])
    return printable(text)


def _table(outcomes: Sequence[Outcome]) -> str:
    lines = [[*_HEADER, "Found"]]
    for outcome in outcomes:
        for finding in outcome.findings:
            # Masked before it is cut and escaped, after which a secret would no longer be recognised.
            first_line = printable(finding.detail).partition("\n")[0]
            lines.append([finding.status, outcome.check.name, finding.subject, first_line.replace("|", "\\|")])
    *padded_columns, _ = zip(*lines, strict=True)
    widths = [max(map(len, column)) for column in padded_columns]
    lines.insert(1, [*("-" * width for width in widths), "---"])
    padded = []
    for *cells, detail in lines:
        padded.append(f"| {' | '.join(map(str.ljust, cells, widths))} | {detail} |")
    return "\n".join(padded)


def _faults(outcomes: Sequence[Outcome]) -> list[str]:
    sections = []
    for outcome in outcomes:
        faults = [finding for finding in outcome.findings if finding.is_fault]
        long_details = [finding.detail for finding in faults if "\n" in finding.detail]
        text = "\n\n".join([outcome.last_output, *long_details]).strip()
        if faults and text:
            indented = "\n".join(f"    {line}".rstrip() for line in text.splitlines())
            sections.append(f"The end of the output of {outcome.check.name}:\n\n{indented}")
    return sections


def _totals(outcomes: Sequence[Outcome]) -> str:
    counts: Counter[Status] = Counter()
    for outcome in outcomes:
        counts.update(finding.status for finding in outcome.findings)
    return "In all, " + ", ".join(f"{counts[status]} {status.lower()}" for status in Status) + "."
