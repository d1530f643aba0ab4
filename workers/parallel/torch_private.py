"""Every private name of PyTorch that Everstep uses."""

from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

__all__ = ["DefaultAllGather", "DefaultReduceScatter"]
