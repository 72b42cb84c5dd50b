"""A check, what it is given, and what it gives back."""

import json
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from trainer.doctor.site import Site


class Status(StrEnum):
    PASSED = "passed"
    SKIPPED = "skipped"
    FELL_BACK = "FELL BACK"
    FAILED = "FAILED"


@dataclass(frozen=True)
class Finding:
    status: Status
    subject: str
    detail: str

    @classmethod
    def judged(cls, holds: bool, subject: str, detail: str) -> "Finding":
        return cls(Status.PASSED if holds else Status.FAILED, subject, detail)

    @property
    def is_fault(self) -> bool:
        return self.status in (Status.FELL_BACK, Status.FAILED)


@dataclass(frozen=True)
class Check:
    name: str
    subject: str
    function: str  # As module:name in `checks`, so that only the check's own process imports it.
    devices: int = 0  # Of one node.
    takes_all_devices: bool = False  # Then `devices` is the least that makes sense, over all nodes.
    settings: Mapping[str, Any] = field(default_factory=dict)  # Of its run.
    engine: str | None = None  # The server that it needs.
    needs_gpu: bool = False
    needs_cluster: bool = False
    needs_storage: bool = False  # On a cluster.


@dataclass(frozen=True)
class Job:
    check: Check
    site: Site
    folder: Path  # Its own, on this machine.

    @property
    def log(self) -> Path:
        return self.folder / "output.log"

    @property
    def shared_folder(self) -> Path:
        return self.site.shared_folder / self.folder.name

    def report(self, finding: Finding) -> None:
        """At once, so that the findings before a crash or a hang are not lost."""
        with (self.folder / "reported.jsonl").open("a") as file:
            print(json.dumps(astuple(finding)), file=file)

    def reported(self) -> list[Finding]:
        path = self.folder / "reported.jsonl"
        lines = path.read_text().splitlines() if path.exists() else []
        return [Finding(Status(status), subject, detail) for status, subject, detail in map(json.loads, lines)]


@dataclass(frozen=True)
class Outcome:
    check: Check
    findings: list[Finding]
    last_output: str = ""

    @property
    def has_fault(self) -> bool:
        return any(finding.is_fault for finding in self.findings)
