"""The YAML that `accelerate config` writes. It says how to launch, and little about the training."""

from everstep.service.importers.deepspeed import import_deepspeed, put_offload
from everstep.service.importers.fragment import ACCUMULATION, Fragment
from everstep.service.importers.fsdp import import_fsdp, put_replicas
from everstep.service.importers.source import Source

_PRECISIONS = {"no": "fp32", "false": "fp32", "bf16": "bf16", "fp16": "fp16", "fp8": "fp8"}
_SECTIONS = {"fsdp": "fsdp_config", "deepspeed": "deepspeed_config", "megatron_lm": "megatron_lm_config"}
_SIZES = "parallelism_config.parallelism_config_"
_MEGATRON = "megatron_lm_config.megatron_lm_"


def import_accelerate(source: Source, fragment: Fragment) -> None:
    source.check_sections("parallelism_config", *_SECTIONS.values())
    if processes := source.get("num_processes"):
        fragment.put("resources.devices", processes.count(), processes)
    if precision := source.get("mixed_precision"):
        fragment.put("train.precision", precision.choice(_PRECISIONS, "no, bf16, fp16 or fp8"), precision)
    _distribution(source, fragment)
    for kind, field in (("tp", "parallel.tp"), ("cp", "parallel.cp"), ("sp", "parallel.cp")):
        if size := source.get(f"{_SIZES}{kind}_size"):
            if size.count() > 1 or not fragment.get(field):
                fragment.put(field, size.count(), size)
            size.is_carried = True
    put_replicas(fragment, source.get(f"{_SIZES}dp_replicate_size"), source.get(f"{_SIZES}dp_shard_size"))


def _distribution(source: Source, fragment: Fragment) -> None:
    setting = source.get("distributed_type")
    kind = setting.word() if setting else "no"
    for other in _SECTIONS.keys() - {kind}:
        for unused in source.under(_SECTIONS[other]):
            unused.leave(f"Accelerate ignores it too, as distributed_type is not {other.upper()}.")
    if not setting:
        return
    setting.is_carried = True
    if kind == "fsdp":
        import_fsdp(source, fragment, "Accelerate")
    elif kind == "deepspeed":
        _deepspeed(source, fragment)
    elif kind == "megatron_lm":
        _megatron(source, fragment)
    elif kind in ("no", "false", "multi_gpu", "multi_cpu"):
        fragment.put("parallel.zero", 0, setting)
    elif kind.startswith("multi_") or kind in ("xla", "tpu"):
        setting.leave("Everstep trains on NVIDIA GPUs and on CPUs.")
    else:
        raise setting.error("NO, MULTI_GPU, MULTI_CPU, FSDP, DEEPSPEED or MEGATRON_LM")


def _deepspeed(source: Source, fragment: Fragment) -> None:
    if stage := source.get("deepspeed_config.zero_stage"):
        fragment.put("parallel.zero", stage.count(least=0), stage)
    if accumulation := source.get("deepspeed_config.gradient_accumulation_steps"):
        fragment.put(ACCUMULATION, accumulation.count(), accumulation)
    if (clipping := source.get("deepspeed_config.gradient_clipping")) and clipping.word() != "none":
        fragment.put("train.clip_grad_norm", clipping.number(), clipping)
    if not (file := source.get("deepspeed_config.deepspeed_config_file")) or file.word() == "none":
        fragment.default("Accelerate", {"parallel.zero": 2})
    elif named := fragment.follow(file):
        import_deepspeed(named, fragment)
    put_offload(fragment, *(source.get(f"deepspeed_config.offload_{part}_device") for part in ("optimizer", "param")))


def _megatron(source: Source, fragment: Fragment) -> None:
    for kind in ("tp", "pp"):
        if degree := source.get(f"{_MEGATRON}{kind}_degree"):
            fragment.put(f"parallel.{kind}", degree.count(), degree)
    if clipping := source.get(f"{_MEGATRON}gradient_clipping"):
        fragment.put("train.clip_grad_norm", clipping.number(), clipping)
    if sharded := source.get(f"{_MEGATRON}use_distributed_optimizer"):
        fragment.put("parallel.zero", int(sharded.flag()), sharded)
    if recompute := source.get(f"{_MEGATRON}recompute_activations"):
        fragment.put("parallel.recompute", "selective" if recompute.flag() else "none", recompute)
