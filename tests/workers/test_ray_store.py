"""Through PyTorch's own C++ side, as gloo and NCCL call it, and against its `HashStore`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import psutil
import pytest
import torch.distributed as dist

from workers.cluster.devices.host import DeviceHost
from workers.cluster.devices.ray_store import RayStore, start_rendezvous


def answers_of(store):
    store.set("a", b"\x00\xff")
    return [
        store.get("a"),
        [store.add("n", 2), store.add("n", 3), store.get("n")],
        [store.check(["a", "n"]), store.check(["a", "absent"])],
        [store.compare_set(*each) for each in [("c", "x", "y"), ("c", "", "1"), ("c", "0", "2"), ("c", "1", "3")]],
        [store.delete_key("a"), store.delete_key("a"), store.check(["a"])],
        store.clone().get("c"),
    ]


def test_it_answers_as_pytorchs_own_store_does_and_waits_within_a_limit(local_ray):
    own = RayStore(start_rendezvous(), timedelta(minutes=10))
    store = dist.PrefixStore("group", own)
    assert answers_of(store) == answers_of(dist.HashStore())
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(store.get, "late")
        with pytest.raises(dist.DistStoreError, match="group/late"):
            store.wait(["late"], timedelta(seconds=0.2))
        store.set("late", "here")
        assert waiting.result() == b"here"


def test_the_first_rank_of_several_nodes_opens_no_port_for_the_rendezvous(local_ray):
    def listening():
        return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}

    before = listening()
    host = DeviceHost(0, SimpleNamespace(world_size=2, devices_per_node=1, timeout=timedelta(minutes=1)))
    rendezvous = asyncio.run(host.open_rendezvous())
    assert listening() <= before
    store = RayStore(rendezvous, timedelta(minutes=1))
    assert store.add("ranks", 1) == 1
