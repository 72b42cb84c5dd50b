"""The page of a real run with tools, failed sessions and two data sources, in a browser."""

import json
import shutil

import pytest

from tests.support.browser import chromium, report_page
from tests.support.command import read_lines, read_metrics, run_warm, toy_settings
from tests.support.runs import data_in
from trainer.report import live

CODE = '''
import os, shutil
from rollout.tools import ParsedReply, ToolCall, function_tool, register_format

@function_tool
def echo(text: str):
    """Repeats.

    Args:
        text: What to repeat.
    """
    return f"echoed {text}"

@register_format("anything")
def anything(text, tools):
    return ParsedReply("", [ToolCall("echo", {"text": "hi"})])

async def faulty(episode):
    await episode.conversation().reply(max_tokens=3)
    if episode.id.uid.startswith("2-") and episode.id.session_id == 0:
        shutil.copy(os.path.join(os.path.dirname(__file__), "run/report.html"), episode.row.columns["copy"])
    if episode.id.session_id == 1:
        raise KeyError("planned")
'''
REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    return {"always": 1, "never": 0}.get(ground_truth, len(solution_str) % 2)
"""


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    """During step 2, a session copies the page to early.html."""
    folder = tmp_path_factory.mktemp("reported")
    settings = toy_settings(folder, tiny_model(), rows=4)
    rows = [
        {"data_source": "tools", "agent_name": "tool_agent", "reward_model": {"ground_truth": "varies"}},
        {"data_source": "tools", "agent_name": "tool_agent", "reward_model": {"ground_truth": "always"}},
        {"data_source": "plain", "agent_name": "faulty", "reward_model": {"ground_truth": "varies"}},
        {"data_source": "plain", "agent_name": None, "reward_model": {"ground_truth": "never"}},
    ]
    lines = []
    for line, own in zip(read_lines(folder / "train.jsonl"), rows, strict=True):
        lines.append(json.dumps(line | own | {"copy": str(folder / "early.html")}) + "\n")
    (folder / "train.jsonl").write_text("".join(lines))
    (folder / "agents.py").write_text(CODE)
    (folder / "agents.yaml").write_text(json.dumps([{"name": "faulty", "_target_": "agents.faulty"}]))
    (folder / "my_reward.py").write_text(REWARD)
    settings |= {
        "rollout.agent.agent_loop_config_path": "agents.yaml",
        "rollout.multi_turn": "{function_tool_path:agents.py,format:anything,max_assistant_turns:2}",
        "algorithm.adv_estimator": "grpo",
        "data.val_files": folder / "train.jsonl",
        "data.max_response_length": 80,
        "data.shuffle": False,
        "trainer.total_epochs": 2,
        "trainer.test_freq": 2,
        "trainer.save_freq": 2,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(live, "_LONGEST_PAUSE", 0)  # These steps are shorter than the pause between two writes.
        run_warm(folder, settings)
    return folder


@pytest.fixture
def page():
    with chromium() as browser, report_page(browser) as page:
        yield page


@pytest.mark.extended
def test_the_page_grows_with_the_run_and_shows_its_tools_failures_and_sources(folder, page, tmp_path):
    assert data_in(folder / "early.html")["runs"][0]["last_step"] == 1
    page.open(shutil.copy(folder / "early.html", tmp_path / "report.html"))
    page.choose("source", "plain")
    page.choose("reason", "env_error")
    assert page.texts(".group h3") == ["Step 1"]
    shutil.copy(folder / "run/report.html", tmp_path / "report.html")
    page.browser.refresh()
    assert page.texts(".group h3") == ["Step 2", "Step 1"] and page.texts(".score") == ["dropped"] * 2
    assert "planned" in page.texts(".response .error")[0] and "line 3" in page.texts(".group header span")[0]

    page.choose("source", "tools")
    page.choose("reason", "max_turns")
    assert page.texts(".message small")[:3] == ["assistant", "tool echo", "assistant"]
    assert page.texts(".message pre")[:2] == ['→ echo({"text": "hi"})', "echoed hi"]
    assert "echoed hi" in page.texts(".response > pre .inserted")[0]
    page.type("text", "ECHOED")
    assert page.texts(".message mark")[0] == page.texts(".response > pre mark")[0] == "echoed"
    page.type("text", "")
    facts = " ".join(page.texts(".response > small"))
    for line in read_lines(folder / "rollouts/2.jsonl"):
        if line["stop_reason"] == "max_turns":
            assert f"advantage {line['advantage']:.3g} · {line['response_tokens']} tokens," in facts

    steps = read_metrics(folder / "run")
    drawn = {f"data_source/{source}/score/mean" for source in ("plain", "tools")}
    drawn |= {"tool/echo/calls_per_session", "training/no_gradient_token_ratio", "ledger/never_solved"}
    assert drawn <= set(page.texts(".legend span"))
    assert "Tokens that gave no gradient" in page.texts("#headlines span")
    highs = [steps[step]["val-interval/tools/reward/mean@1/high"] for step in (0, 2)]
    assert page.traces(page.plot("Validation, tools"))[0]["y"][:2] == pytest.approx(highs, abs=1e-4)
    page.choose("origin", "plain")
    assert "row 3" in page.texts("#examples pre")
