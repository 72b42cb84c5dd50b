"""Kills random processes of a run, at random moments, and compares its end with that of an undisturbed run."""

import argparse
import contextlib
import random
import re
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.command import assert_same_bits, run_command, start_command
from tests.support.faults import stateful_settings
from tests.support.models import save_tiny_model

_STEPS_PER_KILL = 4
_PATIENCE_SECONDS = 240
# Only these may end the command: Ray ends a driver that loses them, and a raylet ends with its agents.
_VITAL = {"main_ppo_sync", "gcs_server", "raylet", "ray::DashboardAgent", "ray::RuntimeEnvAgent"}


def wait_for_a_step(running):
    """False if the command ends first."""
    before, deadline = running.output.count("\nstep:"), time.monotonic() + _PATIENCE_SECONDS
    while running.output.count("\nstep:") == before and running.process.poll() is None:
        assert time.monotonic() < deadline, f"The run hangs:\n{running.output[-5000:]}"
        time.sleep(0.05)
    return running.process.poll() is None


def kill_one(running, draws):
    """The name of the victim, or None if it had ended already."""
    names = {}
    for process in running.processes():
        with contextlib.suppress(psutil.Error, IndexError):
            words = " ".join(process.cmdline())
            named = re.search(r"^ray::\w+|main_ppo_sync|\w+(?=\.py )" if "raylet " not in words else "raylet", words)
            names[process] = named[0] if named else process.name()
    with contextlib.suppress(psutil.Error, IndexError):
        (victim := draws.choice(sorted(names, key=lambda each: (names[each], each.pid)))).kill()
        return names[victim]


def disturb(folder, settings, kills, draws):
    """A command that ends early is started again, as a scheduler would."""
    done, starts = 0, 0
    while True:
        starts, victims = starts + 1, set()
        with start_command(folder, settings) as running:
            while done < kills:
                if draws.random() < 0.15:  # In a start or a restart.
                    time.sleep(draws.uniform(1, 10))
                elif wait_for_a_step(running):
                    time.sleep(draws.uniform(0, 0.5))
                if running.process.poll() is not None:
                    break
                if name := kill_one(running, draws):
                    victims.add(name)
                    print(f"Kill {(done := done + 1)}: {name}", flush=True)
            while wait_for_a_step(running):
                pass
            # `sh` is what ends Ray's agents with the driver. Without it they take a minute or two to notice.
            finished = running.finish(check=False, lingering=240 if "sh" in victims else 30)
        (folder / f"start-{starts}.log").write_text(finished.output)
        if finished.code == 0:
            assert done == kills, f"The run was over after {done} kills."
            return starts
        assert victims & _VITAL, f"The command should have survived {victims}:\n{finished.output[-5000:]}"
        print(f"  The command ended with code {finished.code}. Starting it again.", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=30)
    arguments, root = parser.parse_args(), Path(tempfile.mkdtemp(prefix="lockstep-chaos-"))
    print(f"The runs and their logs are in {root}.", flush=True)
    save_tiny_model("llama", root / "model")
    steps = _STEPS_PER_KILL * arguments.kills + 10
    changes = {"trainer.max_restarts": arguments.kills, "trainer.save_freq": 1, "trainer.logger": "console"}
    changes |= {"trainer.max_actor_ckpt_to_keep": 2, "trainer.max_critic_ckpt_to_keep": 2}

    def settings_in(folder):
        folder.mkdir()
        return stateful_settings(folder, root / "model", steps) | changes

    run_command(root / "calm", settings_in(root / "calm"))
    starts = disturb(root / "chaos", settings_in(root / "chaos"), arguments.kills, random.Random(arguments.seed))
    assert_same_bits(root / "chaos", root / "calm")
    print(f"After {arguments.kills} kills and {starts} starts, {steps} steps have the same weights, metrics and dumps.")


if __name__ == "__main__":
    main()
