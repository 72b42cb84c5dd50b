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
from trainer.report.picking import MAX_SESSIONS, SPLITS, excerpt_folder, steps_in
from trainer.report.samples import SampleReader
from trainer.report.symptoms import is_training, symptoms_of
from trainer.tracking.metrics_file import read_description, read_steps

REPORT_NAME = "report.html"
_PAGE = Path(__file__).with_name("page")
# The metrics that the page's scripts draw.
_CHARTED = re.compile(
    r"val-core/|val-aux/.*/mean@|reward_extra/|timing_s/|perf/(mfu/|shared)|rollout/num_turn/(p|max)"
    r"|rollout/stop_reason/.*/ratio|(rollout|reward)/failed/ratio|critic/(score/|vf_explained)|(actor|critic)/grad_norm"
    r"|actor/(entropy$|kl_loss|ppo_kl|reward_kl_penalty$)|rollout_corr/k3_kl|response_length/|reward/uniform"
)


def write_report(folders: Sequence[Path], path: Path, reader: SampleReader, reads_dumps: bool = True) -> None:
    runs = [_run(folder, name, reader, reads_dumps) for folder, name in zip(folders, _names(folders), strict=True)]
    limits = {"sessions": MAX_SESSIONS}
    data = {"runs": runs, "written": time.strftime("%Y-%m-%d %H:%M:%S %Z"), "limits": limits}
    library = importlib.resources.files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8")
    scripts = [library, "".join((_PAGE / f"{name}.js").read_text("utf-8") for name in ("page", "charts", "samples"))]
    hashes = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    parts = {
        "HASHES": " ".join(f"'sha256-{each}'" for each in hashes),
        "STYLE": (_PAGE / "page.css").read_text("utf-8"),
        # Without a "<", no text in it can end its element.
        "DATA": json.dumps(to_json_value(data), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        "SCRIPTS": "".join(f"<script>{script}</script>" for script in scripts),
    }
    pieces = re.split(r"\{\{(\w+)\}\}", (_PAGE / "page.html").read_text("utf-8"))
    write_atomically(path, (parts[piece] if index % 2 else piece for index, piece in enumerate(pieces)))


def _names(folders: Sequence[Path]) -> list[str]:
    """The shortest ends of their paths that tell them apart."""
    paths = [folder.resolve().parts for folder in folders]
    depth = next(n for n in range(1, 1000) if len({path[-n:] for path in paths}) == len(set(paths)))
    return [str(Path(*path[-depth:])) for path in paths]


def _run(folder: Path, name: str, reader: SampleReader, reads_dumps: bool) -> dict[str, Any]:
    description = read_description(folder)
    by_step: dict[int, dict[str, Any]] = {}
    for line in read_steps(folder):
        by_step.setdefault(line["step"], {}).update(line["data"])
    by_step = dict(sorted(by_step.items()))
    names = sorted(filter(_CHARTED.match, set().union(*by_step.values())))
    samples = {}
    for split in SPLITS:
        dumps = description.get("dumps", {}).get(split) if reads_dumps else None
        dumps = dumps if dumps and steps_in((folder / dumps).resolve()) else None
        marker = "timing_s/step" if split == "train" else "timing_s/testing"
        logged = {step for step, metrics in by_step.items() if marker in metrics}
        steps, count = reader.read((folder / dumps).resolve() if dumps else excerpt_folder(folder, split), logged)
        samples[split] = {
            "steps": {step: own.groups for step, own in steps.items()},
            "stored_steps": count,
            "lines": sum(own.lines for own in steps.values()),
            "unreadable": sum(own.unreadable for own in steps.values()),
            "dumps": dumps,
        }
    return {
        "name": name,
        "config": {key: _as_text(value) for key, value in leaves_of(description["config"]).items()},
        "steps": list(by_step),
        "series": {name: [_rounded(metrics.get(name)) for metrics in by_step.values()] for name in names},
        "warnings": list(_warnings(description["config"], by_step)),
        "samples": samples,
    }


def _warnings(config: Mapping[str, Any], by_step: Mapping[int, Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    numbers = [step for step, metrics in by_step.items() if is_training(metrics)]
    steps = [by_step[step] for step in numbers]
    for symptom in symptoms_of(config):
        if found := [(step, text) for end, step in enumerate(numbers, 1) if (text := symptom.at(steps, end))]:
            (first, _), (last, evidence) = found[0], found[-1]
            times = {"first": first, "last": last, "ongoing": last == numbers[-1]}
            yield {"title": symptom.title, "evidence": evidence, "advice": symptom.advice, **times}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _rounded(value: Any) -> float | None:
    return float(f"{value:.5g}") if isinstance(value, int | float) and math.isfinite(value) else None
