"""Reads run folders, and writes the page with its data and scripts inside."""

import base64
import hashlib
import importlib.resources
import json
import re
import time
from collections import ChainMap
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from configs.leaves import leaves_of
from rollout.json_values import to_json_value
from trainer.durable import write_atomically
from trainer.report.dump_lines import as_text
from trainer.report.evaluations import evaluation_data
from trainer.report.metrics.charts import chart_data
from trainer.report.metrics.curves import Curves, MetricsByStep, RunCurves, curves_of, every_curve_data, metrics_by_step
from trainer.report.metrics.headlines import headlines_of
from trainer.report.metrics.history import warnings_of
from trainer.report.metrics.objective import is_supervised, lacks_training_scores, telling_curves
from trainer.report.metrics.symptoms import symptoms_of
from trainer.report.picking import MAX_SESSIONS, SPLITS, Split, excerpt_folder, steps_in
from trainer.report.prompts import prompt_data
from trainer.report.samples import SampleReader
from trainer.tracking.evaluations import EVALUATIONS, SUMMARY, Evaluation, read_evaluations
from trainer.tracking.metrics_file import read_description

REPORT_NAME = "report.html"
_PAGE = Path(__file__).with_name("page")
# In the order in which they run.
_SCRIPTS = "elements address heading plots tooltip charts evaluations prompts groups samples config start"


def write_report(folders: Sequence[Path], path: Path, reader: SampleReader, reads_dumps: bool = True) -> None:
    runs = []
    curves = []
    for folder, name in zip(folders, _names(folders), strict=True):
        run, telling = _run(folder, reader, reads_dumps)
        runs.append(run | {"name": name})
        curves.append(RunCurves(name, telling))
    data = {
        "runs": [run | {"headlines": headlines_of(own, curves)} for run, own in zip(runs, curves, strict=True)],
        "charts": chart_data(curves),
        "written": time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        "limits": {"sessions": MAX_SESSIONS},
    }
    write_atomically(path, _page_with(data))


def _page_with(data: dict[str, Any]) -> list[str]:
    """The page, in pieces."""
    library = importlib.resources.files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8")
    ours = "".join((_PAGE / f"{name}.js").read_text("utf-8") for name in _SCRIPTS.split())
    scripts = [library, ours]
    fillings = {
        "HASHES": " ".join(map(_allowance, scripts)),
        "STYLE": (_PAGE / "page.css").read_text("utf-8"),
        # Without a "<", no text in it can end its element.
        "DATA": json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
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


def _run(folder: Path, reader: SampleReader, reads_dumps: bool) -> tuple[dict[str, Any], Curves]:
    """Its part of the page, and its curves for the parts that depend on the other runs."""
    description = read_description(folder)
    settings = description["config"]
    by_step = metrics_by_step(folder)
    curves = curves_of(by_step)
    shortened = every_curve_data(curves)
    dumps = description.get("dumps", {}) if reads_dumps else {}
    config = {key: as_text(value) for key, value in leaves_of(settings).items()}
    evaluations = read_evaluations(folder)
    samples: dict[str, Any] = {split: _samples(folder, split, dumps.get(split), by_step, reader) for split in SPLITS}
    if reads_dumps:
        samples |= _evaluated_samples(folder, evaluations, reader)
    run = {
        "config": config,
        "is_supervised": is_supervised(curves),
        "last_step": max(by_step, default=None),
        "warnings": list(warnings_of(symptoms_of(settings), by_step, config)),
        "evaluations": to_json_value(evaluation_data(evaluations)),
        "prompts": None if lacks_training_scores(curves, settings) else to_json_value(prompt_data(folder)),
        "samples": samples,
        "curves": shortened,
        "joins_steps": any(len(shortened[metric]["x"]) < len(curve.steps) for metric, curve in curves.items()),
    }
    return run, telling_curves(curves, settings)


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
    return _samples_in(source, logged, dumps, reader)


def _evaluated_samples(folder: Path, evaluations: Sequence[Evaluation], reader: SampleReader) -> dict[str, Any]:
    """Those of the latest evaluation that has any, as a further split."""
    for evaluation in reversed(evaluations):
        if evaluation.steps:
            own = Path() if (folder / SUMMARY).exists() else Path(EVALUATIONS, str(evaluation.number))
            dumps = (own / evaluation.steps[0].dump).parent
            steps = {step.step for step in evaluation.steps}
            return {f"evaluation {evaluation.number}": _samples_in(folder / dumps, steps, f"{dumps}/", reader)}
    return {}


def _samples_in(source: Path, logged: Collection[int], dumps: str | None, reader: SampleReader) -> dict[str, Any]:
    steps, count = reader.read(source, logged)
    return {
        "steps": {step: to_json_value(samples.groups) for step, samples in steps.items()},
        "thumbnails": dict(ChainMap(*(samples.thumbnails for samples in steps.values()))),
        "stored_steps": count,
        "lines": sum(samples.lines for samples in steps.values()),
        "unreadable": sum(samples.unreadable for samples in steps.values()),
        "dumps": dumps,
    }
