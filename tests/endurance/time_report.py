"""Times the report of a made-up run of 2,000 steps and 100,000 samples: `python -m tests.endurance.time_report`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from selenium.webdriver.support.ui import WebDriverWait

from tests.support.browser import chromium
from tests.support.runs import write_run

_ALL_IN_VIEW_ARE_DRAWN = """
const inView = [...document.querySelectorAll('.plot')].filter(plot => plot.getBoundingClientRect().top < innerHeight);
return document.querySelector('.response') && inView.length && inView.every(plot => plot.querySelector('.main-svg'));
"""


def seconds_to_open(path):
    """In a new browser, so that nothing is cached."""
    with chromium() as page:
        page.get("data:text/html,The browser has started.")
        started = time.perf_counter()
        page.get(path.as_uri())
        WebDriverWait(page, 60, poll_frequency=0.02).until(lambda _: page.execute_script(_ALL_IN_VIEW_ARE_DRAWN))
        return time.perf_counter() - started


def main():
    with tempfile.TemporaryDirectory() as folder:
        run = write_run(Path(folder, "run"), 2000, prompts=10, samples=5, words=400)
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "trainer.report", run], check=True, stdout=subprocess.DEVNULL)
        page = run / "report.html"
        print(f"Built in {time.perf_counter() - started:.1f} s, {page.stat().st_size / 1e6:.1f} MB.")
        print(f"Opened in {', '.join(f'{seconds_to_open(page):.2f}' for _ in range(5))} s.")


if __name__ == "__main__":
    main()
