"""Runs the code of the CUDA path as far as it goes without a GPU, and exits with status 1 on a fault."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from scripts.rehearsal.parts import PARTS


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="scripts/rehearse_gpu",
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:12} {part.summary}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all of them")
    parser.add_argument("--quick", action="store_true", help="a few cases of each part, as CI runs it")
    arguments = parser.parse_args()
    for name in arguments.parts:
        if name not in PARTS:
            parser.error(f"there is no part {name!r}. Choose from {', '.join(PARTS)}.")

    names = arguments.parts or list(PARTS)
    environments = {name: PARTS[name].environment() for name in names}

    def passes(name: str) -> bool:
        command = [sys.executable, "-m", "scripts.rehearsal.parts", name, *(["--quick"] if arguments.quick else [])]
        return subprocess.run(command, env=environments[name]).returncode == 0

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failed = [name for name, passed in zip(names, pool.map(passes, names), strict=True) if not passed]
    if failed:
        sys.exit(f"The rehearsal failed in: {', '.join(failed)}.")
    print("The rehearsal found no fault. Nothing ran on a GPU.")


if __name__ == "__main__":
    main()
