"""Prints a run's first and last validation result, and where its files are. It takes the run's own arguments."""

from configs.compose import load_config
from trainer.main_ppo_sync import COMMAND
from trainer.tracking.metrics_file import read_steps


def _gain(name: str, points: list[tuple[int, float]]) -> str:
    """From each validation's step and value."""
    first_step, first = points[0]
    last_step, last = points[-1]
    is_accuracy = "/acc/" in name
    what = "accuracy" if is_accuracy else "reward"
    style = ".1%" if is_accuracy else ".3f"
    after = f", {last:{style}} after (step {last_step})" if len(points) > 1 else ""
    return f"Validation {what}: {first:{style}} before (step {first_step}){after}  [{name}]"


def main() -> None:
    arguments = COMMAND.parse_arguments()
    config = load_config(arguments.overrides, arguments.config_path, arguments.config_name)
    folder = config.trainer.run_folder
    if arguments.cfg or not (folder / "metrics.jsonl").exists():
        return
    series: dict[str, list[tuple[int, float]]] = {}
    for line in read_steps(folder):
        for name, value in line["data"].items():
            if name.startswith("val-core/") and "/mean@" in name:
                series.setdefault(name, []).append((line["step"], value))
    print()
    for name, points in series.items():
        print(_gain(name, points))
    print(f"Results: {folder}")
    print(f"Report:  {folder / 'report.html'}")
    exports = folder.glob("global_step_*/actor/huggingface/*.safetensors")
    latest = max(exports, key=lambda path: path.stat().st_mtime, default=None)
    if latest:
        print(f"Model:   {latest.parent}")


if __name__ == "__main__":
    main()
