"""A long run holds no more at its end than it did early on."""

from statistics import median

import pytest

from tests.support.command import read_lines, run_command
from tests.support.faults import stateful_settings

# An estimator runs in the driver, once in each step.
MEASURES = """
import contextlib, json, psutil, ray
from ray._private import internal_api
from trainer.learning.advantages import gae

def measured(episodes, config):
    held = []
    for each in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):  # It may end at any moment.
            if each.status() != psutil.STATUS_ZOMBIE:
                held.append((each.memory_info().rss / 2**20, each.num_fds(), each.num_threads()))
    memory, files, threads = map(sum, zip(*held))
    state = internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
    sample = {
        "memory": memory,
        "files": files,
        "threads": threads,
        "objects": internal_api.get_memory_info_reply(state).store_stats.num_local_objects,
    }
    state.disconnect()
    print(json.dumps(sample), file=open("held.jsonl", "a"))
    return gae(episodes, config)
"""


@pytest.mark.slow
def test_300_steps_leave_memory_handles_and_the_object_store_flat(tiny_model, tmp_path):
    (tmp_path / "measures.py").write_text(MEASURES)
    settings = stateful_settings(tmp_path, tiny_model(), steps=300) | {"trainer.test_freq": 10, "trainer.save_freq": 10}
    run_command(tmp_path, settings | {"algorithm.adv_estimator": "measures.py:measured", "critic.enable": True})
    samples = read_lines(tmp_path / "held.jsonl")
    assert len(samples) == 300
    for name, slack in {"memory": 40, "files": 10, "threads": 10, "objects": 5}.items():
        early, late = (median(sample[name] for sample in part) for part in (samples[50:100], samples[250:]))
        print(f"{name}: {early:.0f} in steps 51 to 100, {late:.0f} in steps 251 to 300")
        assert late <= early + slack, name
