"""The communicator of torch_platform.py, which vLLM can import only once it has a platform."""

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class Communicator(CpuCommunicator):
    """Adds the uneven exchanges of data-parallel experts."""

    def all_gatherv(self, tensors, dim=0, sizes=None):
        shares = [None] * self.world_size
        dist.all_gather_object(shares, tensors, group=self.device_group)
        return [torch.cat(parts, dim) for parts in zip(*shares, strict=True)]

    def reduce_scatterv(self, tensor, dim=0, sizes=None):
        return self.all_reduce(tensor.clone()).split(sizes, dim)[self.rank_in_group]
