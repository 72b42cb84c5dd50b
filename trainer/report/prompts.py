"""What the page shows of the ledger: the prompts that are always, never and newly solved, by data source."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from configs.errors import LockstepError
from trainer.tracking.ledger_files import read_summary

_MAX_EXAMPLES = 200  # Of each kind, over all sources.


def prompt_data(folder: Path) -> dict[str, Any] | None:
    """As prompts.js reads it. A summary that cannot be read costs the page only this section."""
    try:
        summary = read_summary(folder)
    except LockstepError as error:
        return {"error": str(error), "sources": []}
    if summary is None or not summary["sources"]:
        return None
    each = _MAX_EXAMPLES // len(summary["sources"])
    return summary | {"sources": [_with_fewer_examples(source, each) for source in summary["sources"]]}


def _with_fewer_examples(source: Mapping[str, Any], limit: int) -> dict[str, Any]:
    return {**source, "examples": {kind: examples[:limit] for kind, examples in source["examples"].items()}}
