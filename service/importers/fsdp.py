"""The `fsdp_config` section and the parallel sizes, which Accelerate and Axolotl share."""

import math

from everstep.service.importers.fragment import REPLICAS, Fragment
from everstep.service.importers.source import Setting, Source

STAGES = {"full_shard": 3, "shard_grad_op": 2, "no_shard": 0, "hybrid_shard": 3, "hybrid_shard_zero2": 2}
_NUMBERED = {str(number): name for number, name in enumerate(STAGES, 1)}
_RESHARDING = {"true": "full_shard", "false": "shard_grad_op"}  # FSDP2
_STRATEGIES = {name: name for name in STAGES} | _RESHARDING | _NUMBERED
_NO_GROUPS = "Its sharding is carried, but not its groups of replicas. Set parallel.shard_size to the ranks of one."


def import_fsdp(source: Source, fragment: Fragment, tool: str) -> None:
    def get(name: str) -> Setting | None:
        return source.get(f"fsdp_config.fsdp_{name}", f"fsdp_config.{name}")

    source.check_sections("fsdp_config")
    strategies = [get("reshard_after_forward"), get("sharding_strategy")]
    if (version := source.get("fsdp_version") or get("version")) and version.count() == 2:
        strategies.reverse()
    for strategy in filter(None, strategies):  # the one that this version reads comes last
        put_strategy(fragment, strategy.choice(_STRATEGIES), strategy)
    fragment.default(tool, {"parallel.zero": 3})
    if offload := get("offload_params"):
        fragment.put("parallel.offload", "cpu" if offload.flag() else "none", offload)
    if recompute := get("activation_checkpointing"):
        if recompute.flag():
            fragment.put("parallel.recompute", "full", recompute)
        else:
            recompute.leave("It is off here, and may be turned on elsewhere. parallel.recompute decides.")


def put_strategy(fragment: Fragment, strategy: str, origin: Setting) -> None:
    fragment.put("parallel.zero", STAGES[strategy], origin)
    if strategy.startswith("hybrid"):
        origin.leave(_NO_GROUPS)


def put_replicas(fragment: Fragment, replicate: Setting | None, shard: Setting | None) -> None:
    if sizes := [size.count() for size in (replicate, shard) if size]:
        fragment.put(REPLICAS, math.prod(sizes), replicate, shard)
    if replicate and replicate.count() > 1 and shard and shard.count() > 1:
        replicate.leave(_NO_GROUPS)
