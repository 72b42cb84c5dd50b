"""Builds and calls the CPU's kernels for a decoding step: its attention, and its products with the weights.

torch's attention spends most of its time between a response's few queries, and Inductor's is no quicker.
"""

import ctypes
import functools
import logging
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from configs.errors import summarize
from workers.model.attention.softmax import Softmax

logger = logging.getLogger("lockstep")

_PANEL = 16  # Rows of a weight that lie together, feature by feature.
_FLAGS = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
_ANY_ORDER_OF_SUMS = ["-fassociative-math", "-fno-signed-zeros", "-fno-trapping-math"]


class _Cache(ctypes.Structure):
    _fields_ = (("keys", ctypes.c_void_p), ("values", ctypes.c_void_p), ("length", ctypes.c_int64))

    @classmethod
    def of(cls, layer: Tensor) -> "_Cache":
        keys = layer.data_ptr()
        return cls(keys, keys + layer.nbytes // 2, layer.shape[3])


class AttentionKernel:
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


class ProductKernel:
    def __init__(self, function: Any) -> None:
        self._function = function
        function.argtypes = [*[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 3, ctypes.c_int]
        function.restype = None

    def linear(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        """It keeps a copy of the weight. All tensors are in fp32."""
        rows, depth = weight.shape
        whole = functional.pad(weight, (0, 0, 0, -rows % _PANEL)) if rows % _PANEL else weight
        panels = whole.reshape(-1, _PANEL, depth).mT.contiguous()
        width = len(whole)

        def multiply(inputs: Tensor) -> Tensor:
            if inputs.dtype != panels.dtype or inputs.shape[-1] != depth:  # The kernel would read other memory.
                raise RuntimeError(f"A layer for {depth} features in fp32 got {inputs.shape[-1]} in {inputs.dtype}.")
            inputs = inputs.contiguous()
            outputs = inputs.new_empty(*inputs.shape[:-1], width)
            pointers = (inputs.data_ptr(), panels.data_ptr(), outputs.data_ptr())
            self._function(*pointers, inputs.numel() // depth, depth, width, torch.get_num_threads())
            outputs = outputs if width == rows else outputs[..., :rows].contiguous()
            return outputs if bias is None else outputs.add_(bias)

        return multiply


@functools.cache
def attention_kernel(head_size: int, dtype: torch.dtype) -> AttentionKernel | None:
    if dtype not in (torch.float32, torch.bfloat16):
        return None
    sizes = [f"-DSIZE={head_size}", f"-DBF16={int(dtype == torch.bfloat16)}"]
    library = _built("step_attention.c", *_ANY_ORDER_OF_SUMS, *sizes)
    return AttentionKernel(library.attend) if library else None


@functools.cache
def product_kernel(dtype: torch.dtype) -> ProductKernel | None:
    """Its tiles are made for AVX2. With AVX-512, oneDNN's are wider."""
    if dtype != torch.float32 or torch.backends.cpu.get_cpu_capability() != "AVX2":
        return None
    library = _built("step_products.c", f"-DPANEL={_PANEL}")
    return ProductKernel(library.multiply) if library else None


def _built(source: str, *flags: str) -> ctypes.CDLL | None:
    """None where it cannot be built. That takes a fraction of a second, so it is kept only for the process."""
    with tempfile.TemporaryDirectory(prefix="lockstep-kernel-") as folder:
        library = str(Path(folder, "kernel.so"))
        try:
            command = ["cc", *_FLAGS, *flags, str(Path(__file__).with_name(source)), "-o", library, "-lm"]
            subprocess.run(command, check=True, capture_output=True)
            return ctypes.CDLL(library)
        except (OSError, subprocess.CalledProcessError) as error:
            logger.warning(
                "With a C compiler that has OpenMP, %s would speed up decoding. %.200s", source, summarize(error)
            )
            return None
