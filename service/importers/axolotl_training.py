"""Axolotl's batch, optimizer, schedule and precision."""

import math
import re

from everstep.service.importers.fragment import ACCUMULATION, Fragment
from everstep.service.importers.source import Source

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
    for name, field in (("eval_steps", "train.eval_every_steps"), ("save_steps", "checkpoint.every_steps")):
        if (every := source.get(name)) and every.number() >= 1:
            fragment.put(field, every.count(), every)
        elif every and every.number() and (steps := fragment.get("train.steps")):
            fragment.put(field, math.ceil(every.number() * steps), every)
        elif every:
            every.leave(f"It is a share of the steps, whose number depends on the data. Set {field}.")


def settle_training(source: Source, fragment: Fragment) -> None:
    """After a DeepSpeed file has had its say."""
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
    if seed := source.get("seed"):
        fragment.put("train.seed", seed.count(least=0), seed)


def _batch(source: Source, fragment: Fragment) -> None:
    if micro := source.get("micro_batch_size"):
        fragment.put("train.micro_batch_size", micro.count(), micro)
    if rows := source.get("batch_size"):  # of one process
        fragment.put(ACCUMULATION, max(1, rows.count() // (micro.count() if micro else 1)), rows)
    if accumulation := source.get("gradient_accumulation_steps"):
        fragment.put(ACCUMULATION, accumulation.count(), accumulation)


def _optimizer(source: Source, fragment: Fragment) -> None:
    if (kind := source.get("optimizer")) and kind.word() in _PLAIN_ADAMW:
        kind.is_carried = True
    elif kind and _LEAN_ADAMW.fullmatch(kind.word()):
        kind.approximate(
            "Everstep trains with plain AdamW, whose state may need more memory. See parallel.zero and offload."
        )
    elif kind:
        kind.refuse("Everstep trains with AdamW, which needs a rate of its own.")
    for name, field in _NUMBERS.items():
        if setting := source.get(name):
            fragment.put(field, setting.number(), setting)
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
    if floor := source.get("lr_scheduler_kwargs.min_lr"):
        fragment.put("train.min_lr", floor.number(), floor)
    share = source.get("cosine_min_lr_ratio", "lr_scheduler_kwargs.min_lr_rate", "lr_scheduler_kwargs.min_lr_ratio")
    if share and (lr := fragment.get("train.lr")) is not None:
        fragment.put("train.min_lr", float(f"{lr * share.number():.12g}"), share)
    if decay := source.get("lr_scheduler_kwargs.num_decay_steps"):
        fragment.put("train.decay_steps", decay.count(least=0), decay)


def _warmup(source: Source, fragment: Fragment) -> None:
    count, ratio, steps = source.get("warmup_steps"), source.get("warmup_ratio"), fragment.get("train.steps")
    if ratio and ratio.number() > 1:
        raise ratio.error("a share of at most 1")
    if count and ratio:
        ratio.leave("It is overridden by warmup_steps.")
    if not (given := count or ratio):
        return
    if not given.number() or (count and count.number() >= 1):
        fragment.put("train.warmup_steps", _never_one(given.count(least=0)), given)
    elif steps:
        share = given.number() * steps  # Axolotl rounds a ratio down, and transformers a share in warmup_steps up
        fragment.put("train.warmup_steps", math.ceil(share) if count else _never_one(int(share)), given)
    else:
        given.approximate(
            f"The number of steps depends on the data. Set train.warmup_steps to {given.number():g} of them."
        )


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
