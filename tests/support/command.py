"""Runs the real command, and reads what it left."""

import contextlib
import io
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
import time
import uuid
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.distributed.checkpoint as dcp

from tests.support.sessions import overrides, whole_key
from trainer.main_ppo_sync import main

TIMINGS = r"^timing_|perf/(?!total_num_tokens)"  # The metrics that differ from run to run.
REWARD = """
import numpy as np

def compute_score(data_source, solution_str, ground_truth, extra_info):
    if ground_truth == "flat":
        return {"score": 0.1}
    vowels = sum(letter in "aeiou" for letter in solution_str)
    return {"score": np.float32(vowels - 0.1 * len(solution_str)), "acc": np.bool_(vowels > 0), "pred": str(vowels)}
"""


def write_rows(path, count, source="toy"):
    rows = [
        {
            "prompt": [{"role": "user", "content": f"row {index}" + " x" * (index % 3)}],
            "data_source": source,
            "reward_model": {"ground_truth": "flat" if index == 1 else str(index)},
            "extra_info": {"index": index},
        }
        for index in range(count)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def toy_settings(folder, model, rows=5):
    (folder / "my_reward.py").write_text(REWARD)
    return {
        "model.path": model,
        "data.train_files": write_rows(folder / "train.jsonl", rows),
        "data.train_batch_size": rows,
        "data.max_prompt_length": 40,
        "data.max_response_length": 14,
        "rollout.n": 3,
        "reward.custom_reward_function.path": folder / "my_reward.py",
        "trainer.device": "cpu",
        "trainer.precision": "fp32",
        "trainer.default_local_dir": folder / "run",
        "trainer.rollout_data_dir": folder / "rollouts",
        "trainer.dump_token_ids": True,
        "trainer.save_freq": -1,
    }


@dataclass
class Finished:
    code: int
    output: str

    def assert_refused(self, *fragments):
        assert self.code == 1, self.output
        for fragment in fragments:
            assert str(fragment) in self.output, self.output
        assert "Traceback" not in self.output and "ray::" not in self.output, self.output


class Running:
    def __init__(self, process, log, mark):
        self.process, self._log, self._mark = process, log, mark

    @property
    def output(self):
        return os.pread(self._log.fileno(), 2**26, 0).decode(errors="replace")

    def wait_for(self, condition, seconds=600):
        """`condition` is a function, or a pattern for the output."""
        holds = condition if callable(condition) else lambda: re.search(condition, self.output)
        deadline = time.monotonic() + seconds
        while not (found := holds()):
            assert self.process.poll() is None and time.monotonic() < deadline, f"no {condition}:\n{self.output}"
            time.sleep(0.05)
        return found

    def processes(self, named=""):
        """Those of this run alone, whose command line has that text."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("LOCKSTEP_TEST_RUN") == self._mark and named in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def finish(self, check=True, seconds=1800, lingering=30):
        """Also checks that no process of the run outlives it."""
        code = self.process.wait(seconds)
        assert not check or code == 0, self.output
        deadline = time.monotonic() + lingering
        while (left := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.2)
        assert not left, f"left behind: {left}"
        return Finished(code, self.output)


@contextlib.contextmanager
def start_command(
    folder, settings, *flags, launcher=("-m", "trainer.main_ppo_sync"), wrapper=(), python=sys.executable, **env
):
    """In a process group of its own, as a shell would start it."""
    mark = uuid.uuid4().hex
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    # Ray renames its processes by overwriting their environment, unless told not to.
    environment |= {"LOCKSTEP_TEST_RUN": mark, "SPT_NOENV": "1", "OMP_WAIT_POLICY": "PASSIVE", **env}
    command = [*wrapper, python, *launcher, *flags, *overrides(settings)]
    with (
        tempfile.TemporaryFile("a+b") as log,
        subprocess.Popen(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
        ) as process,
    ):
        running = Running(process, log, mark)
        try:
            yield running
        finally:
            for left in running.processes():
                with contextlib.suppress(psutil.Error):
                    left.kill()


def run_command(folder, settings, *flags, check=True, **options):
    with start_command(folder, settings, *flags, **options) as running:
        return running.finish(check)


def run_warm(folder, settings, *flags, check=True, main=main):
    """The command's `main` in this process, on warm workers. What they print may come too late."""
    output, logger = io.StringIO(), logging.getLogger("lockstep")
    with (
        contextlib.chdir(folder),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        mock.patch.multiple(logger, handlers=[], propagate=True),
    ):
        code = main([*map(str, flags), *overrides(settings)])
    assert not check or code == 0, output.getvalue()
    return Finished(code, output.getvalue())


def as_mapping(settings):
    """For `trainer.train`."""
    return {whole_key(key): value for key, value in settings.items()}


def read_lines(path):
    def refuse(constant):
        raise AssertionError(f"{constant} in {path}")

    with Path(path).open() as file:
        return [json.loads(line, parse_constant=refuse) for line in file]


def read_metrics(run_folder):
    lines = read_lines(run_folder / "metrics.jsonl")
    assert all(line.keys() == {"step", "data"} for line in lines)
    assert len({line["step"] for line in lines}) == len(lines)
    return {line["step"]: line["data"] for line in lines}


def read_tensors(folder):
    """A Distributed Checkpoint, whole."""
    described = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in described.items()}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    return tensors


def assert_same_bits(one, other):
    """Two runs from `toy_settings` have the same last checkpoint, metrics (timings aside) and dumps."""

    def metrics(folder):
        steps = read_metrics(folder / "run").items()
        return [(step, {name: own[name] for name in own if not re.search(TIMINGS, name)}) for step, own in steps]

    def dumps(folder):
        """A line names its row's file, of which each folder has its own copy."""
        paths = [*folder.glob("rollouts/*.jsonl"), *folder.glob("validation/*.jsonl")]
        return {path.relative_to(folder): path.read_text().replace(f"{folder}/", "") for path in paths}

    def tensors(folder):
        last = folder / f"run/global_step_{metrics(folder)[-1][0]}"
        return {path.parts[-3:-1]: read_tensors(path.parent) for path in last.glob("*/*/.metadata")}

    assert metrics(one) == metrics(other)
    assert dumps(one) and dumps(one) == dumps(other)
    assert ("actor", "optimizer") in tensors(one)
    torch.testing.assert_close(tensors(one), tensors(other), atol=0, rtol=0)


def read_wandb(run_folder):
    """The records of the latest offline run."""
    from wandb.proto.wandb_internal_pb2 import Record

    # The file is a LevelDB log: after a header, blocks of 32 KiB that hold fragments of records.
    data, at, records, pending = max(run_folder.glob("wandb/offline-run-*/*.wandb")).read_bytes(), 7, [], b""
    while at + 7 <= len(data):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
            continue
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # A whole record, or the last fragment of one.
            records.append(Record.FromString(pending))
            pending = b""
    return records


def wandb_history(records):
    history = {}
    for record in records:
        if record.HasField("history"):
            items = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            history[items["_step"]] = items
    return history
