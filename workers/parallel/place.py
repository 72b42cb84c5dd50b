"""Where a rank is in a layout. Ranks run through TP first, so that its groups stay in a node, then DP, then PP."""

from dataclasses import dataclass

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.distributed_c10d import _set_pg_timeout

from configs.schema import Layout
from workers.cluster.device import Device


@dataclass(frozen=True)
class Place:
    layer_mesh: DeviceMesh  # What FSDP shards a layer over: the data-parallel ranks.
    # The same for the embeddings and the head. TP does not split them, so its ranks take a shard too.
    outer_mesh: DeviceMesh
    tensor_mesh: DeviceMesh | None = None
    pipeline_mesh: DeviceMesh | None = None

    @property
    def stage(self) -> int:
        return self.pipeline_mesh.get_local_rank() if self.pipeline_mesh else 0

    @property
    def stages(self) -> int:
        return self.pipeline_mesh.size() if self.pipeline_mesh else 1

    def rank_of_stage(self, stage: int) -> int:
        """The rank that has this one's place in that stage."""
        assert self.pipeline_mesh
        return int(self.pipeline_mesh.mesh[stage])


def place_in(layout: Layout, device: Device) -> Place:
    """Every rank of the pool must call it. Roles of one layout share their process groups."""
    data = device.world_size // (layout.tensor * layout.pipeline)
    shards = layout.fsdp_size if layout.fsdp_size > 0 else data
    if shards == device.world_size:
        return Place(device.mesh, device.mesh)

    def mesh(**sizes: int) -> DeviceMesh:
        if (key := tuple(sizes.items())) not in device.meshes:
            made = init_device_mesh(device.torch_device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
            for group in made.get_all_groups():
                _set_pg_timeout(device.timeout, group)
            device.meshes[key] = made
        return device.meshes[key]

    outer = {"pipeline": layout.pipeline, "replicate": data // shards}
    whole = mesh(**outer, shard=shards, tensor=layout.tensor)
    widened = mesh(**outer, wide=shards * layout.tensor) if layout.tensor > 1 else None
    hybrid = ("replicate",) if data > shards else ()
    return Place(
        whole[*hybrid, "shard"],
        widened[*hybrid, "wide"] if widened else whole[*hybrid, "shard"],
        whole["tensor"] if layout.tensor > 1 else None,
        whole["pipeline"] if layout.pipeline > 1 else None,
    )
