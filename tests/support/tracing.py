"""What a GPU would need of our code, checked on the CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

_WAITS = (torch.ops.aten._local_scalar_dense, torch.ops.aten.nonzero, torch.ops.aten.masked_select)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function, args, kwargs or {}, result := function(*args, **kwargs or {})))
        return result

    @property
    def waits(self):
        """The operations for whose result a host would have to wait."""
        return [
            function
            for function, args, *_ in self.calls
            if function.overloadpacket in _WAITS
            or (function is torch.ops.aten.index.Tensor and any(getattr(i, "dtype", 0) == torch.bool for i in args[1]))
        ]


def capture(run):
    """Like a CUDA graph, a replay repeats the same operations on the same inputs, and runs none of the Python."""
    run()
    with Recording() as recording:
        output = run()
    if recording.waits:
        return run

    def replay():
        renewed = {}
        for function, args, kwargs, result in recording.calls:
            own_args, own_kwargs = tree_map(lambda each: renewed.get(id(each), each), (args, kwargs))
            pairs = zip(tree_leaves(result), tree_leaves(function(*own_args, **own_kwargs)), strict=True)
            renewed.update({id(old): new for old, new in pairs if isinstance(old, torch.Tensor)})
        capture.replays += 1
        return renewed[id(output)]

    return replay


capture.replays = 0


def decode_as_on_cuda(replica):
    replica.capture, replica.burst = capture, 8
