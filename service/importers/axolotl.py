"""Axolotl's YAML: the layout, the trackers and the training. Its data, model and objective have files of their own."""

import math
import re
from collections.abc import Callable
from typing import Any

from everstep.service.importers.accelerate import STAGES, import_fsdp, put_replicas, put_strategy
from everstep.service.importers.axolotl_data import import_data
from everstep.service.importers.axolotl_model import import_model
from everstep.service.importers.axolotl_objective import import_objective
from everstep.service.importers.deepspeed import import_deepspeed
from everstep.service.importers.fragment import ACCUMULATION, Fragment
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
        fragment.carry(field, source.get(name), read)
    for section in ("overrides_of_model_config", "model_config"):
        for setting in source.under(section):
            fragment.put(f"model.overrides{setting.name.removeprefix(section)}", setting.value, setting)
    import_objective(source, fragment)
    import_model(source, fragment)
    import_data(source, fragment)
    import_training(source, fragment)
    _layout(source, fragment)
    fill_in_training(source, fragment)
    for tracker in _TRACKERS:
        _tracker(source, fragment, tracker)
    fragment.note("Axolotl's relative paths start where it is run, and a spec's at its own folder.")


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
        import_deepspeed(source.section("deepspeed"), fragment)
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


_NUMBERS = {
    "learning_rate": "train.lr",
    "weight_decay": "train.weight_decay",
    "adam_epsilon": "train.eps",
    "max_grad_norm": "train.clip_grad_norm",
}
_SCHEDULES = {
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "linear": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "warmup_stable_decay": "wsd",
}
_PLAIN_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused")
_LEAN_ADAMW = re.compile(r"(paged_|ao_|optimi_)?adamw(_torch|_bnb)?(_\d+bit|_fp8|_anyprecision|_xla|_npu_fused)?")
_BETAS = {"adam_beta1": 0.9, "adam_beta2": 0.999}
_DEFAULTS = {
    "train.micro_batch_size": 1,
    "train.betas": list(_BETAS.values()),
    "train.weight_decay": 0.0,
    "train.seed": 42,
}
_WARMUP_RATIO, _MOST_WARMUP_STEPS = 0.03, 100


def import_training(source: Source, fragment: Fragment) -> None:
    _length(source, fragment)
    _batch(source, fragment)
    _optimizer(source, fragment)
    _schedule(source, fragment)
    _precision(source, fragment)
    _interval(source, fragment, "train.eval_every_steps", "eval_steps", "evals_per_epoch")
    _interval(source, fragment, "checkpoint.every_steps", "save_steps", "saves_per_epoch")


def _interval(source: Source, fragment: Fragment, field: str, in_steps: str, per_epoch: str) -> None:
    if (every := source.get(in_steps)) and every.number() >= 1:
        fragment.put(field, every.count(), every)
    elif every and every.number():
        fragment.put(field, _share_of_steps(every.number(), fragment), every)
    if not (times := source.get(per_epoch)) or times.is_off:
        return
    if field.startswith("train.eval") and not fragment.get("data.eval"):
        times.leave("Nothing is held out to evaluate.")
    else:  # Axolotl counts num_epochs even beside max_steps
        epochs = found.number() if (found := source.get("num_epochs")) else 1
        fragment.put(field, _share_of_steps(1 / max(1, times.number() * epochs), fragment), times)


def _share_of_steps(share: float, fragment: Fragment) -> int | str:
    """A percentage is rounded down, so that a third of 300 steps is not 101."""
    if steps := fragment.get("train.steps"):
        return math.ceil(share * int(steps))
    return f"{max(1, math.floor(round(share * 1e8, 3))) / 1e6:f}".rstrip("0").rstrip(".") + "%"


def fill_in_training(source: Source, fragment: Fragment) -> None:
    """Puts Axolotl's defaults for what is still unset. Call it after any DeepSpeed file has been imported."""
    floor = {} if fragment.get("train.schedule") == "constant" else {"train.min_lr": 0.0}
    steps, has_warmup = fragment.get("train.steps"), source.get("warmup_ratio") or source.get("warmup_steps")
    usual = steps and _never_one(min(int(_WARMUP_RATIO * steps), _MOST_WARMUP_STEPS))
    warmup = {"train.warmup_steps": usual} if steps and not has_warmup else {}
    fragment.default("Axolotl", _DEFAULTS | floor | warmup)
    if not has_warmup and fragment.get("train.warmup_steps") is None:
        fragment.note("Check the warm-up: Axolotl's default is 3% of the steps, up to 100, and Everstep's is 5%.")


def _length(source: Source, fragment: Fragment) -> None:
    steps, epochs = source.get("max_steps"), source.get("num_epochs")
    if steps and steps.value in (-1, 0):
        steps.leave("It sets no limit.")
    elif steps:
        fragment.put("train.steps", steps.count(), steps)
    if epochs and fragment.get("train.steps"):
        epochs.leave("max_steps gives the length.")
    elif epochs:
        fragment.put("train.epochs", epochs.number(), epochs)
    fragment.carry("train.seed", source.get("seed"), Setting.count_or_zero)


def _batch(source: Source, fragment: Fragment) -> None:
    fragment.carry("train.micro_batch_size", micro := source.get("micro_batch_size"), Setting.count)
    if rows := source.get("batch_size"):  # of one process
        fragment.put(ACCUMULATION, max(1, rows.count() // (micro.count() if micro else 1)), rows)
    fragment.carry(ACCUMULATION, source.get("gradient_accumulation_steps"), Setting.count)


def _optimizer(source: Source, fragment: Fragment) -> None:
    if (kind := source.get("optimizer")) and kind.word() in _PLAIN_ADAMW:
        kind.is_carried = True
    elif kind and _LEAN_ADAMW.fullmatch(kind.word()):
        kind.approximate(
            "Everstep trains with plain AdamW, whose state may need more memory. See parallel.zero and offload."
        )
    elif kind and kind.word() == "muon":
        fragment.put("train.optimizer", "muon", kind)
    elif kind:
        kind.refuse("Everstep trains with AdamW or Muon, which need a rate of their own.")
    for name, field in _NUMBERS.items():
        fragment.carry(field, source.get(name), Setting.number)
    betas = [source.get(name) for name in _BETAS]
    if any(betas):
        values = [beta.number() if beta else usual for beta, usual in zip(betas, _BETAS.values(), strict=True)]
        fragment.put("train.betas", values, *betas)


def _schedule(source: Source, fragment: Fragment) -> None:
    if (kind := source.get("lr_scheduler")) and kind.word() in _SCHEDULES:
        fragment.put("train.schedule", _SCHEDULES[kind.word()], kind)
    elif kind:
        kind.refuse("Everstep's schedules are cosine, linear, constant and wsd.")
    if kind and kind.word() == "constant":  # transformers' has no warm-up, whatever is asked for
        fragment.put("train.warmup_steps", 0, kind)
        for unused in filter(None, map(source.get, ("warmup_steps", "warmup_ratio"))):
            unused.leave("It is overridden by lr_scheduler.")
    else:
        _warmup(source, fragment)
    if kind and fragment.get("train.schedule") == "wsd":
        if (shape := source.get("lr_scheduler_kwargs.decay_type")) and shape.word() == "linear":
            shape.is_carried = True
        else:
            (shape or kind).approximate("The decay of Everstep's wsd is linear, and transformers' default a cosine.")
    fragment.carry("train.min_lr", source.get("lr_scheduler_kwargs.min_lr"), Setting.number)
    share = source.get("cosine_min_lr_ratio", "lr_scheduler_kwargs.min_lr_rate", "lr_scheduler_kwargs.min_lr_ratio")
    if share and (lr := fragment.get("train.lr")) is not None:
        fragment.put("train.min_lr", float(f"{lr * share.number():.12g}"), share)
    fragment.carry("train.decay_steps", source.get("lr_scheduler_kwargs.num_decay_steps"), Setting.count_or_zero)


def _warmup(source: Source, fragment: Fragment) -> None:
    count, ratio, steps = source.get("warmup_steps"), source.get("warmup_ratio"), fragment.get("train.steps")
    if ratio and ratio.number() > 1:
        raise ratio.error("a share of at most 1")
    if count and ratio:
        ratio.leave("It is overridden by warmup_steps.")
    if not (given := count or ratio):
        return
    if not given.number() or (count and count.number() >= 1):
        fragment.put("train.warmup_steps", _never_one(given.count_or_zero()), given)
    elif steps:
        share = given.number() * steps  # Axolotl rounds a ratio down, and transformers a share in warmup_steps up
        fragment.put("train.warmup_steps", math.ceil(share) if count else _never_one(int(share)), given)
    else:
        fragment.put("train.warmup_steps", _share_of_steps(given.number(), fragment), given)


def _never_one(warmup_steps: int) -> int:
    """As in Axolotl."""
    return 2 if warmup_steps == 1 else warmup_steps


def _precision(source: Source, fragment: Fragment) -> None:
    names = {"fp8": ("fp8",), "bf16": ("bf16", "bfloat16"), "fp16": ("fp16", "float16"), "fp32": ("float32",)}
    switches = {precision: switch for precision in names if (switch := source.get(*names[precision]))}
    on = [precision for precision, switch in switches.items() if switch.flag()]
    bf16 = source.given("bf16")
    if "bf16" in on and "fp16" in on:
        raise switches["fp16"].error("false, since bf16 is true")
    if on or "bf16" in switches:
        fragment.put("train.precision", on[0] if on else "fp32", *switches.values())
    elif bf16:
        fragment.put("train.precision", "auto", bf16, *switches.values())
    if on and bf16 and bf16.is_auto:
        bf16.leave(f"It is overridden by {switches[on[0]].name}.")
