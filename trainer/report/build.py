"""Reads run folders, and writes the page with its data and scripts inside."""

import base64
import hashlib
import importlib.resources
import json
import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from configs.leaves import leaves_of
from rollout.json_values import to_json_value
from trainer.durable import write_atomically
from trainer.report.charts import chart_data, is_drawn
from trainer.report.picking import MAX_SESSIONS, SPLITS, Split, excerpt_folder, steps_in
from trainer.report.samples import SampleReader
from trainer.report.symptoms import is_training, symptoms_of
from trainer.tracking.metrics_file import read_description, read_steps

REPORT_NAME = "report.html"
_PAGE = Path(__file__).with_name("page")

MetricsByStep = dict[int, dict[str, Any]]


def write_report(folders: Sequence[Path], path: Path, reader: SampleReader, reads_dumps: bool = True) -> None:
    runs = [_run(folder, name, reader, reads_dumps) for folder, name in zip(folders, _names(folders), strict=True)]
    data = {
        "runs": runs,
        "written": time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        "limits": {"sessions": MAX_SESSIONS},
        **chart_data(),
    }
    write_atomically(path, _page_with(data))


def _page_with(data: dict[str, Any]) -> list[str]:
    """The page, in pieces."""
    library = importlib.resources.files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8")
    ours = "".join((_PAGE / f"{name}.js").read_text("utf-8") for name in ("page", "charts", "samples"))
    scripts = [library, ours]
    fillings = {
        "HASHES": " ".join(map(_allowance, scripts)),
        "STYLE": (_PAGE / "page.css").read_text("utf-8"),
        # Without a "<", no text in it can end its element.
        "DATA": json.dumps(to_json_value(data), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        "SCRIPTS": "".join(f"<script>{script}</script>" for script in scripts),
    }
    pieces = re.split(r"\{\{(\w+)\}\}", (_PAGE / "page.html").read_text("utf-8"))
    pieces[1::2] = [fillings[name] for name in pieces[1::2]]
    return pieces


def _allowance(script: str) -> str:
    """What lets it run under the page's content security policy."""
    digest = hashlib.sha256(script.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"


def _names(folders: Sequence[Path]) -> list[str]:
    """The shortest ends of their paths that tell them apart."""
    paths = [folder.resolve().parts for folder in folders]
    depth = 1
    while len({path[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [str(Path(*path[-depth:])) for path in paths]


def _run(folder: Path, name: str, reader: SampleReader, reads_dumps: bool) -> dict[str, Any]:
    description = read_description(folder)
    by_step = _metrics_by_step(folder)
    dumps = description.get("dumps", {}) if reads_dumps else {}
    return {
        "name": name,
        "config": {key: _as_text(value) for key, value in leaves_of(description["config"]).items()},
        "steps": list(by_step),
        "series": _series(by_step),
        "warnings": list(_warnings(description["config"], by_step)),
        "samples": {split: _samples(folder, split, dumps.get(split), by_step, reader) for split in SPLITS},
    }


def _metrics_by_step(folder: Path) -> MetricsByStep:
    by_step: MetricsByStep = {}
    for line in read_steps(folder):
        by_step.setdefault(line["step"], {}).update(line["data"])
    return dict(sorted(by_step.items()))


def _series(by_step: MetricsByStep) -> dict[str, list[float | None]]:
    logged = set().union(*by_step.values())
    series = {}
    for name in sorted(filter(is_drawn, logged)):
        series[name] = [_rounded(metrics.get(name)) for metrics in by_step.values()]
    return series


def _samples(
    folder: Path, split: Split, dumps: str | None, by_step: MetricsByStep, reader: SampleReader
) -> dict[str, Any]:
    """From the dumps if there are any, and else from the run's excerpt."""
    if dumps and steps_in((folder / dumps).resolve()):
        source = (folder / dumps).resolve()
    else:
        source = excerpt_folder(folder, split)
        dumps = None
    marker = "timing_s/step" if split == "train" else "timing_s/testing"
    logged = {step for step, metrics in by_step.items() if marker in metrics}
    steps, count = reader.read(source, logged)
    return {
        "steps": {step: samples.groups for step, samples in steps.items()},
        "stored_steps": count,
        "lines": sum(samples.lines for samples in steps.values()),
        "unreadable": sum(samples.unreadable for samples in steps.values()),
        "dumps": dumps,
    }


def _warnings(config: Mapping[str, Any], by_step: MetricsByStep) -> Iterator[dict[str, Any]]:
    numbers = [step for step, metrics in by_step.items() if is_training(metrics)]
    steps = [by_step[step] for step in numbers]
    for symptom in symptoms_of(config):
        evidence_by_step = {step: symptom.at(steps, end) for end, step in enumerate(numbers, 1)}
        seen_at = [step for step, evidence in evidence_by_step.items() if evidence]
        if seen_at:
            yield {
                "title": symptom.title,
                "evidence": evidence_by_step[seen_at[-1]],
                "advice": symptom.advice,
                "first": seen_at[0],
                "last": seen_at[-1],
                "ongoing": seen_at[-1] == numbers[-1],
            }


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _rounded(value: Any) -> float | None:
    return float(f"{value:.5g}") if isinstance(value, int | float) and math.isfinite(value) else None
