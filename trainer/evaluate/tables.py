"""An evaluation and a comparison, as the terminal shows them."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from trainer.tracking.evaluations import Change, Comparison, Difference, Evaluation, Figure

AnyFigure = TypeVar("AnyFigure", bound=Figure)

_PROMPTS_SHOWN = 5
_PROMPT_WIDTH = 70


def evaluation_lines(evaluation: Evaluation, further_sizes: Collection[int]) -> Iterator[str]:
    """A table for each data source, with a row for each step."""
    by_source: dict[str, dict[int, list[Figure]]] = {}
    for step in evaluation.steps:
        for figure in _headlines(step.figures, further_sizes):
            by_source.setdefault(figure.source, {}).setdefault(step.step, []).append(figure)
    yield f"\n{evaluation.target}: {evaluation.description}. 95% intervals over prompts are in brackets."
    for source, by_step in by_source.items():
        columns: dict[str, None] = {}
        for figures in by_step.values():
            columns |= dict.fromkeys(map(_title, figures))
        rows = [["step", "prompts", *columns]]
        for number, figures in by_step.items():
            cells = {_title(figure): _with_interval(figure) for figure in figures}
            rows.append([str(number), str(figures[0].prompts), *(cells.get(column, "") for column in columns)])
        yield f"\n{source}"
        yield from _aligned(rows)
        if _has(columns, "pass") and not _has(columns, "majority"):
            yield "  There is no majority@k, since the reward does not give a response's answer as the extra pred."


def comparison_lines(
    comparison: Comparison, folder: Path, further_sizes: Collection[int], lists_prompts: bool
) -> Iterator[str]:
    yield f"\nFrom {comparison.before} to {comparison.after}"
    rows = [["data source", "statistic", "prompts", "before", "after", "paired difference", ""]]
    for each in _headlines(comparison.differences, further_sizes):
        means = [f"{each.before:.3f}", f"{each.after:.3f}"]
        rows.append([each.source, _title(each), str(each.prompts), *means, _with_interval(each, "+"), _verdict(each)])
    yield from _aligned(rows)
    for note in comparison.notes:
        yield f"  {note}"
    counts = f"{comparison.better_count} prompt(s) got better and {comparison.worse_count} worse"
    yield f"  {counts}. They are listed in {folder / comparison.changes_file}."
    if lists_prompts:
        yield from _change_lines("Better", comparison.better)
        yield from _change_lines("Worse", comparison.worse)


def _headlines(figures: Sequence[AnyFigure], further_sizes: Collection[int]) -> list[AnyFigure]:
    """The means, and pass@k and majority@k for the largest k of their source and for those that were asked for."""
    largest: dict[str, int] = {}
    for figure in figures:
        if not _is_mean(figure):
            largest[figure.source] = max(largest.get(figure.source, 0), _size(figure))
    return [each for each in figures if _is_mean(each) or _size(each) in (largest[each.source], *further_sizes)]


def _is_mean(figure: Figure) -> bool:
    return figure.statistic.startswith("mean@")


def _size(figure: Figure) -> int:
    return int(figure.statistic.partition("@")[2])


def _has(titles: Collection[str], kind: str) -> bool:
    return any(f" {kind}@" in title for title in titles)


def _title(figure: Figure) -> str:
    return f"{figure.variable} {figure.statistic}"


def _with_interval(figure: Figure, sign: str = "") -> str:
    return f"{figure.value:{sign}.3f} [{figure.low:{sign}.3f}, {figure.high:{sign}.3f}]"


def _verdict(difference: Difference) -> str:
    if difference.low > 0:
        return "better"
    return "worse" if difference.high < 0 else "no clear difference"


def _change_lines(heading: str, changes: Sequence[Change]) -> Iterator[str]:
    rows = []
    for change in changes[:_PROMPTS_SHOWN]:
        prompt = " ".join(change.prompt.split())
        if len(prompt) > _PROMPT_WIDTH:
            prompt = prompt[: _PROMPT_WIDTH - 3] + "..."
        rows.append([f"  {change.before:.3g} -> {change.after:.3g}", change.row, prompt])
    if rows:
        yield f"  {heading}, by the most:"
        yield from _aligned(rows)


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()
