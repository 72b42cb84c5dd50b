"""What a GPU would need of our code, checked on the CPU with the rehearsal's stand-ins."""

from scripts.rehearsal.cuda_stand_ins import makes_the_host_wait, recorded_graphs
from scripts.rehearsal.meta_device import Watching
from workers.decoding.graphs import CudaCapture


class Recording(Watching):
    """Of the operations for whose result a host would have to wait."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def run(self, function, args, kwargs):
        if makes_the_host_wait(function, args):
            self.waits.append(function)
        return function(*args, **kwargs)


def capture(run):
    """The engine's own capture, with its replays counted."""
    with recorded_graphs():
        replay = CudaCapture()(run)

    def counted():
        capture.replays += 1
        return replay()

    return counted


capture.replays = 0


def decode_as_on_cuda(replica):
    replica.capture, replica.burst = capture, 8
