"""Builds and calls the CPU's kernel for a decoding step's attention.

torch's kernels spend most of their time between a response's few queries, and Inductor's is no quicker.
"""

import ctypes
import functools
import logging
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from configs.errors import summarize
from workers.model.attention.softmax import Softmax

logger = logging.getLogger("lockstep")

_SOURCE = Path(__file__).with_name("step_attention.c")
_FLAGS = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
_ANY_ORDER_OF_SUMS = ["-fassociative-math", "-fno-signed-zeros", "-fno-trapping-math"]


class _Cache(ctypes.Structure):
    _fields_ = (("keys", ctypes.c_void_p), ("values", ctypes.c_void_p), ("length", ctypes.c_int64))

    @classmethod
    def of(cls, layer: Tensor) -> "_Cache":
        keys = layer.data_ptr()
        return cls(keys, keys + layer.nbytes // 2, layer.shape[3])


class StepKernel:
    def __init__(self, function: Any) -> None:
        self._function = function
        integer, number = ctypes.c_int, ctypes.c_float
        function.argtypes = [*[ctypes.c_void_p] * 4, _Cache, _Cache, *[integer] * 4, number, number, integer]
        function.restype = None

    def attend(self, queries: Tensor, places: Tensor, responses: Tensor, prompts: Tensor, softmax: Softmax) -> Tensor:
        """The source says what each holds. `responses` and `prompts` are whole layers of a `SlotCache`."""
        queries = queries.float().contiguous()
        outputs = torch.empty_like(queries)
        sinks = None if softmax.sinks is None else softmax.sinks.float().contiguous()
        pointers = [None if each is None else each.data_ptr() for each in (queries, outputs, places, sinks)]
        sizes = (*queries.shape[:2], responses.shape[2], softmax.window or 0)
        caches = (_Cache.of(responses), _Cache.of(prompts))
        self._function(*pointers, *caches, *sizes, softmax.scale, softmax.cap or 0, torch.get_num_threads())
        return outputs


@functools.cache
def step_kernel(head_size: int, dtype: torch.dtype) -> StepKernel | None:
    """None where it cannot be built. That takes a fraction of a second, so it is kept only for the process."""
    if dtype not in (torch.float32, torch.bfloat16):
        return None
    sizes = [f"-DSIZE={head_size}", f"-DBF16={int(dtype == torch.bfloat16)}"]
    with tempfile.TemporaryDirectory(prefix="lockstep-kernel-") as folder:
        library = str(Path(folder, "step_attention.so"))
        try:
            command = ["cc", *_FLAGS, *_ANY_ORDER_OF_SUMS, *sizes, str(_SOURCE), "-o", library, "-lm"]
            subprocess.run(command, check=True, capture_output=True)
            return StepKernel(ctypes.CDLL(library).attend)
        except (OSError, subprocess.CalledProcessError) as error:
            logger.info("With a C compiler that has OpenMP, decoding would be quicker. %.200s", summarize(error))
            return None
