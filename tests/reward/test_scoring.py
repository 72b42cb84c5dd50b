import asyncio
import fractions
import json
import time

import numpy as np
import psutil
import pytest
import torch

from configs.errors import LockstepError
from configs.schema import RewardConfig, RewardFunctionConfig
from reward import arithmetic
from reward.functions import UserFunction
from reward.pool import ScorerPool
from reward.score import Call, Score, ScoreFailure, read_result
from workers.cluster.sites import Sites

FUNCTIONS = """
import asyncio, multiprocessing, os, signal, subprocess, sys, time
from sibling import BONUS

def plain(data_source, solution_str, ground_truth, extra_info, scale=1):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)  # Works only on the main thread.
    asyncio.run(asyncio.sleep(0))  # Works only where no loop is running.
    if solution_str == "spin":
        orphan = subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True, text=True)
        forked = os.fork() or time.sleep(600)
        open(extra_info["pid_file"], "w").write(f"{os.getpid()} {forked} {orphan}")
        while True:
            pass
    if solution_str == "crash":
        os._exit(1)
    return {"score": scale * int(solution_str) + BONUS, "truth": ground_truth, "torch": "torch" in sys.modules}

def forking(solution_str, **others):
    with multiprocessing.Pool(2) as pool:
        pool.apply_async(time.sleep, [600])
        value = pool.apply(int, [solution_str])
    for pause in (0, 0.2):
        child = multiprocessing.Process(target=time.sleep, args=[600])
        child.start()
        time.sleep(pause)
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
    return value

async def blocking(solution_str, **others):
    time.sleep(0.6)
    if solution_str == "cancel":
        raise asyncio.CancelledError
    if solution_str == "crash":
        os._exit(1)
    return int(solution_str)

def batch(data_sources, solution_strs, ground_truths, extra_infos):
    return [sorted(solution_strs).index(text) for text in solution_strs if text != "lost"]

waiting = []

async def together(solution_str, **others):
    waiting.append(solution_str)
    while len(waiting) < 4 or solution_str == "hang":
        await asyncio.sleep(0.01)
    return int(solution_str)
"""


@pytest.fixture
def score_all(local_ray, tmp_path):
    (tmp_path / "reward.py").write_text(FUNCTIONS)
    (tmp_path / "sibling.py").write_text("BONUS = 0.5")

    def score_all(name, solutions, path=f"file://{tmp_path}/reward.py", timeout=60.0, workers=1, **kwargs):
        function = UserFunction("key", RewardFunctionConfig(path, name, kwargs))
        pool = ScorerPool(RewardConfig(workers, timeout), {"f": function}, Sites())
        pool.prepare()

        async def run():
            extra_info = {"pid_file": str(tmp_path / "pid")}
            fixed = {"data_source": "toy", "ground_truth": "row", "extra_info": extra_info}
            if name == "batch":
                lists = {f"{key}s": [value] * len(solutions) for key, value in fixed.items()}
                return await pool.score("f", Call({**lists, "solution_strs": list(solutions)}, len(solutions)))
            calls = [Call({**fixed, "solution_str": text}) for text in solutions]
            return [outcome for [outcome] in await asyncio.gather(*(pool.score("f", call) for call in calls))]

        return asyncio.run(run())

    return score_all


def test_scores_stay_with_their_samples_and_configured_arguments_win(score_all):
    outcomes = score_all("plain", map(str, range(20)), workers=2, scale=2, ground_truth="config")
    assert [outcome.value for outcome in outcomes] == [2 * number + 0.5 for number in range(20)]
    assert outcomes[0].extras == {"score": 0.5, "truth": "config", "torch": False}


def test_async_functions_run_concurrently_and_each_has_its_time_limit(score_all):
    first, hung, bad, last = score_all("together", ["1", "hang", "x", "4"], timeout=2)
    assert (first, last) == (Score(1.0), Score(4.0))
    assert "reward.timeout=2 s" in hung.reason and "ValueError" in bad.reason


def test_a_stuck_or_crashed_call_is_ended_and_the_others_are_scored(score_all, tmp_path):
    first, stuck, second, crashed, third = score_all("plain", ["1", "spin", "2", "crash", "3"], timeout=2)
    assert [outcome.value for outcome in (first, second, third)] == [1.5, 2.5, 3.5]
    assert "reward.timeout=2 s" in stuck.reason and "ended its process" in crashed.reason
    pids, deadline = [int(pid) for pid in (tmp_path / "pid").read_text().split()], time.monotonic() + 20

    def alive():
        return [
            each for each in psutil.process_iter(["status"]) if each.pid in pids and each.info["status"] != "zombie"
        ]

    while alive() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert len(pids) == 3 and not alive()


def test_a_function_can_end_the_processes_that_it_starts(score_all):
    assert score_all("forking", "12") == [Score(1.0), Score(2.0)]


def cyclic():
    result = {"score": 1}
    result["a"] = result["b"] = result
    return result


@pytest.mark.parametrize(
    "make",
    [
        lambda: 10**309,
        lambda: {"score": -(10**5000)},
        lambda: 1e300,
        lambda: fractions.Fraction(10**400, 3),
        cyclic,
        lambda: type("Mute", (), {"__str__": None, "__repr__": None})(),
    ],
)
def test_a_result_that_cannot_be_trained_on_or_stored_is_a_failed_sample(make):
    assert isinstance(read_result(make()), ScoreFailure)


@pytest.mark.parametrize("digits", [310, 5000])
def test_an_extra_that_no_float_holds_is_kept_as_text(digits):
    score = read_result({"score": 1, "pred": 10 ** (digits - 1)})
    assert (score.value, score.extras["pred"]) == (1, "1".ljust(digits, "0"))


def test_a_batch_function_sees_all_samples_and_must_score_each(score_all):
    assert [outcome.value for outcome in score_all("batch", "cab")] == [2, 0, 1]
    assert ["not a list of 2 scores" in outcome.reason for outcome in score_all("batch", ["a", "lost"])] == [True] * 2


def test_an_async_sample_is_not_blamed_for_its_neighbours(score_all):
    assert score_all("blocking", "12345678", timeout=2) == [Score(float(number)) for number in range(1, 9)]
    first, crashed, cancelled = score_all("blocking", ["1", "crash", "cancel"])
    assert first == Score(1.0) and "ended its process" in crashed.reason and "CancelledError" in cancelled.reason


def test_an_exception_shows_the_users_frames_only(score_all):
    [failure] = score_all("plain", ["x"])
    assert "reward.py" in failure.reason and "invalid literal" in failure.reason and "worker.py" not in failure.reason


def test_a_function_that_cannot_be_loaded_is_named(score_all, tmp_path):
    (tmp_path / "broken.py").write_text("import no_such_module")
    for name, path, message in [
        ("other", tmp_path / "reward.py", "name: .* has no function other"),
        ("plain", tmp_path / "absent.py", "path: there is no Python file .*absent.py"),
        ("plain", tmp_path / "broken.py", "(?s)importing .* failed.*no_such_module"),
    ]:
        with pytest.raises(LockstepError, match=message):
            score_all(name, [], path=str(path))


@pytest.mark.parametrize(
    "result", [np.nan, None, np.inf, "1", [1], {"acc": 1}, {"score": None}, {"score": np.float32("nan")}], ids=repr
)
def test_what_is_not_a_finite_number_is_a_failure(result):
    assert isinstance(read_result(result), ScoreFailure)


def test_only_true_and_false_count_as_an_accuracy():
    assert read_result(np.float32(0.5)) == read_result(torch.tensor(0.5)) == Score(0.5, {})
    assert read_result(np.bool_(True)) == Score(1.0, {"acc": True})


def test_numpy_extras_become_plain_json():
    extras = {"score": np.int64(1), "ok": np.bool_(True), "x": np.float32(0.5), "in": {"a": np.eye(2)}, "no": np.nan}
    expected = '{"score": 1, "ok": true, "x": 0.5, "in": {"a": [[1.0, 0.0], [0.0, 1.0]]}, "no": null}'
    assert json.dumps(read_result(extras).extras) == expected


@pytest.mark.parametrize(
    ("reply", "stop_reason", "score"),
    [
        ("3 + 4 = 7.", "completed", 1),
        ("3 + 4 = 7", "finish_length", 0),
        ("7 + 4", "completed", 0),
        ("", "completed", 0),
    ],
)
def test_arithmetic(reply, stop_reason, score):
    assert arithmetic.compute_score("arithmetic", reply, "7", {"stop_reason": stop_reason})["score"] == score
