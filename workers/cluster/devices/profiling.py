"""A `torch.profiler` trace of what one device does during a step."""

from pathlib import Path

import torch

from workers.cluster.devices.device import Device


class Profiler:
    def __init__(self, device: Device) -> None:
        self._rank = device.rank

    def start(self) -> None:
        self._profile = torch.profiler.profile()
        self._profile.start()

    def write(self, folder: Path, pool: str) -> None:
        self._profile.stop()
        folder.mkdir(parents=True, exist_ok=True)
        self._profile.export_chrome_trace(str(folder / f"{pool}-rank{self._rank}.json.gz"))
        del self._profile
