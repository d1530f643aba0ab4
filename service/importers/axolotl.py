"""Axolotl's YAML: the model, the layout and the trackers. Its data and its training have files of their own."""

import re
from collections.abc import Callable
from typing import Any

from everstep.service.importers.accelerate import STAGES, import_fsdp, put_replicas, put_strategy
from everstep.service.importers.axolotl_data import import_data
from everstep.service.importers.axolotl_training import import_training, settle_training
from everstep.service.importers.deepspeed import import_deepspeed
from everstep.service.importers.fragment import Fragment
from everstep.service.importers.source import Setting, Source

_PLAIN: dict[str, tuple[str, Callable[[Setting], Any]]] = {
    "base_model": ("model.from", Setting.text),
    "revision_of_model": ("model.revision", Setting.text),
    "tokenizer_config": ("model.tokenizer", Setting.text),
    "trust_remote_code": ("model.trust_remote_code", Setting.flag),
    "output_dir": ("output", Setting.text),
    "tensor_parallel_size": ("parallel.tp", Setting.count),
    "sequence_parallel_degree": ("parallel.cp", Setting.count),
    "context_parallel_size": ("parallel.cp", Setting.count),
    "expert_parallel_size": ("parallel.ep", Setting.count),
    "save_total_limit": ("checkpoint.keep", Setting.count),
    "use_tensorboard": ("tracking.tensorboard", Setting.flag),
}
_RECOMPUTE = {"true": "full", "false": "none", "offload": "full", "offload_disk": "full", "unsloth": "full"}
_TRACKERS = {
    "wandb": {"project": "project", "entity": "entity", "name": "name", "mode": "mode"},
    "mlflow": {"experiment_name": "experiment", "tracking_uri": "uri", "run_name": "name"},
}


def import_axolotl(source: Source, fragment: Fragment) -> None:
    fragment.put("name", re.sub(r"[^\w.+ -]", "-", source.file.stem).lstrip(".+ -")[:100] or "imported")
    for name, (field, read) in _PLAIN.items():
        if setting := source.get(name):
            fragment.put(field, read(setting), setting)
    for section in ("overrides_of_model_config", "model_config"):
        for setting in source.under(section):
            fragment.put(f"model.overrides{setting.name.removeprefix(section)}", setting.value, setting)
    _lora(source, fragment)
    import_data(source, fragment)
    import_training(source, fragment)
    _layout(source, fragment)
    settle_training(source, fragment)
    for tracker in _TRACKERS:
        _tracker(source, fragment, tracker)
    fragment.note("Axolotl's relative paths start where it is run, and a spec's at its own folder.")


def _lora(source: Source, fragment: Fragment) -> None:
    adapter = source.get("adapter")
    if not adapter:
        for setting in source.settings:
            if setting.name.startswith("lora_") and setting.value is not None:
                setting.leave("Axolotl ignores it too, as adapter is not set.")
        return
    if adapter.word() not in ("lora", "qlora"):
        adapter.refuse("LoRA is Everstep's only adapter.")
        return
    if adapter.word() == "qlora":
        adapter.approximate("It becomes LoRA on weights that are not quantised, which needs more memory.")
    names, linear = source.get("lora_target_modules"), source.get("lora_target_linear")
    targets = [name.text() for name in names.items()] if names else []
    if linear and linear.flag():
        fragment.put("model.lora.targets", "all-linear", linear)
        if names:
            names.leave("lora_target_linear covers the linear layers.")
    elif targets and all(re.fullmatch(r"[\w.]+|all-linear", target) for target in targets):
        fragment.put("model.lora.targets", "all-linear" if targets == ["all-linear"] else targets, names, linear)
    else:
        if names:
            names.refuse("model.lora.targets takes names, not a pattern.")
        fragment.put("model.lora.targets", ["q_proj", "v_proj"])
        fragment.note("model.lora.targets is assumed: q_proj and v_proj are PEFT's default for Llama-like models.")
    if names and {"embed_tokens", "lm_head"} & set(targets):
        names.refuse("No embedding or head gets an adapter. Train them whole, with lora_modules_to_save.")
    adapter.is_carried = True
    if rank := source.get("lora_r"):
        fragment.put("model.lora.rank", rank.count(), rank)
    if alpha := source.get("lora_alpha"):
        fragment.put("model.lora.alpha", alpha.number(), alpha)
    fragment.default("PEFT", {"model.lora.rank": 8, "model.lora.alpha": 8})
    if modules := source.get("lora_modules_to_save"):
        fragment.put("model.lora.train_modules", [module.text() for module in modules.items()], modules)


def _layout(source: Source, fragment: Fragment) -> None:
    if recompute := source.get("gradient_checkpointing"):
        fragment.put("parallel.recompute", recompute.choice(_RECOMPUTE), recompute)
        if recompute.word() not in ("true", "false"):
            recompute.leave("Activations are recomputed, and not offloaded.")
    put_replicas(fragment, source.get("dp_replicate_size"), source.get("dp_shard_size"))
    if options := source.get("fsdp"):
        words = " ".join(option.word() for option in options.items()).split()
        for strategy in (word for word in words if word in STAGES):
            put_strategy(fragment, strategy, options)
        if "offload" in words:
            fragment.put("parallel.offload", "cpu", options)
    if (options and options.value) or source.under("fsdp_config") or source.given("fsdp_config"):
        import_fsdp(source, fragment, "Axolotl")
    if source.under("deepspeed"):
        import_deepspeed(source, fragment, within="deepspeed.")
    elif (file := source.get("deepspeed")) and (named := fragment.follow(file)):
        import_deepspeed(named, fragment)


def _tracker(source: Source, fragment: Fragment, tracker: str) -> None:
    settings = {
        field: found for name, field in _TRACKERS[tracker].items() if (found := source.get(f"{tracker}_{name}"))
    }
    switch, mode = source.get(f"use_{tracker}"), settings.get("mode")
    is_on = (switch and switch.flag()) or settings.keys() & {"project", "experiment", "uri"}
    if not is_on or (mode and mode.word() == "disabled"):
        for setting in filter(None, (switch, *settings.values())):
            setting.leave("This tracker is off.")
        return
    fragment.put(f"tracking.{tracker}", {}, switch)
    for field, setting in settings.items():
        fragment.put(f"tracking.{tracker}.{field}", setting.text(), setting)
    secret = " Add WANDB_API_KEY to secrets." if tracker == "wandb" else ""
    fragment.note(f"tracking.{tracker} needs `pip install 'everstep[{tracker}]'`.{secret}")
