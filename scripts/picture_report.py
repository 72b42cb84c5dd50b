"""Makes the picture of the report for the README and the tutorial: `python -m scripts.picture_report RUN`.

RUN is the folder of a finished run, which stays as it is. The script needs Chromium.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

PICTURE = Path(__file__).parents[1] / "docs/report.png"


def main(run: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "report.html")
        subprocess.run([sys.executable, "-m", "trainer.report", run, "--output", page], check=True)
        flags = ["--headless", "--hide-scrollbars", "--window-size=1300,760", "--virtual-time-budget=10000"]
        flags += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        flags += ["--no-sandbox"] * (os.geteuid() == 0)
        subprocess.run(
            ["chromium", *flags, f"--user-data-dir={folder}", f"--screenshot={PICTURE}", page.as_uri()], check=True
        )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
