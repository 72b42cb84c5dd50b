"""The one compiled kernel that seeded sampling needs. Its tokens differ from a GPU server's."""

import numpy as np
import torch


@torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
def noise(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    generators = [np.random.default_rng(key) for key in zip(seeds.tolist(), positions.tolist(), strict=True)]
    return torch.from_numpy(np.stack([generator.integers(2**32, size=len(columns)) for generator in generators]))
