"""What Axolotl trains of a model: its adapter, its unfrozen weights and its new tokens."""

import itertools
import math
import re

from everstep.service.importers.fragment import Fragment
from everstep.service.importers.source import Setting, Source

_OF_THE_ADAPTER = ("lora_r", "lora_alpha", "lora_target_modules", "lora_target_linear", "peft_layers_to_transform")
_ANY_WORD = re.compile(r"(\[(?:0-9|a-z_?)\]|\\[dw])\+")
_PLAIN_PATTERN = re.compile(r"(?:[\w.*]|\[[\w-]+\])+")
_MOST_ALTERNATIVES = 100


def import_model(source: Source, fragment: Fragment) -> None:
    if _has_lora(source):
        _lora(source, fragment)
    if unfrozen := source.get("unfrozen_parameters"):
        _unfrozen(unfrozen, fragment, has_adapter=bool(source.get("adapter")))
    lists = list(filter(None, map(source.get, ("special_tokens.additional_special_tokens", "tokens"))))
    if lists:
        fragment.put("model.new_tokens", [token.text() for one in lists for token in one.items()], *lists)


def _has_lora(source: Source) -> bool:
    adapter = source.get("adapter")
    for setting in () if adapter else source.settings:
        if setting.name.startswith("lora_") and setting.value is not None:
            setting.leave("Axolotl ignores it too, as adapter is not set.")
    if adapter and adapter.word() not in ("lora", "qlora"):
        adapter.refuse("LoRA is Everstep's only adapter.")
    elif adapter:
        adapter.is_carried = True
    return bool(adapter and adapter.is_carried)


def _lora(source: Source, fragment: Fragment) -> None:
    adapter, in_4_bits = source.get("adapter"), source.get("load_in_4bit")
    if (adapter and adapter.word() == "qlora") or (in_4_bits and in_4_bits.flag()):
        fragment.put("model.lora.quantize", "nf4", in_4_bits)
    if (dropout := source.get("lora_dropout")) and fragment.get("train.objective") in ("dpo", "kto"):
        dropout.leave("TRL turns dropout off for DPO and KTO too.")
    else:
        fragment.carry("model.lora.dropout", dropout, Setting.number)
    if modules := source.get("lora_modules_to_save"):
        fragment.put("model.lora.train_modules", [module.text() for module in modules.items()], modules)
    if start := source.get("lora_model_dir"):
        fragment.put("model.lora.from", start.text(), start)
        for setting in filter(None, map(source.get, _OF_THE_ADAPTER)):
            setting.leave("The adapter in lora_model_dir has its own.")
        return
    _targets(source, fragment)
    fragment.carry("model.lora.rank", source.get("lora_r"), Setting.count)
    fragment.carry("model.lora.alpha", source.get("lora_alpha"), Setting.number)
    fragment.default("PEFT", {"model.lora.rank": 8, "model.lora.alpha": 8})
    if layers := source.get("peft_layers_to_transform"):
        patterns = [f"layers.{layer.count_or_zero()}" for layer in layers.items()]
        fragment.put("model.train_only", patterns + fragment.get("model.lora.train_modules", []), layers)


def _targets(source: Source, fragment: Fragment) -> None:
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
            names.refuse("model.lora.targets takes names, not a pattern. model.train_only chooses layers.")
        fragment.put("model.lora.targets", ["q_proj", "v_proj"])
        fragment.note("model.lora.targets is assumed: q_proj and v_proj are PEFT's default for Llama-like models.")
    if names and {"embed_tokens", "lm_head"} & set(targets):
        names.refuse("No embedding or head gets an adapter. Train them whole, with lora_modules_to_save.")


def _unfrozen(setting: Setting, fragment: Fragment, has_adapter: bool) -> None:
    patterns = [_patterns_of(item.text()) for item in setting.items()]
    if has_adapter:
        setting.refuse("Beside an adapter, name the modules to train in full in lora_modules_to_save.")
    elif not all(patterns):
        odd = setting.items()[patterns.index([])].shown
        setting.refuse(f"model.train_only has no form for {odd}. It takes whole weights, by parts of their paths.")
    else:
        fragment.put("model.train_only", list(itertools.chain(*patterns)), setting)


def _patterns_of(expression: str) -> list[str]:
    """Axolotl's regular expression, whose dots are literal, as patterns. None, if it says more than they can."""
    if re.search(r"\[\d*:?\d*\]$", expression):  # some rows of a weight
        return []
    is_closed = expression.endswith(("$", ".", ".*"))
    text = expression.removeprefix("^").removesuffix("$").replace("\\.", ".").removesuffix(".*").removesuffix(".")
    text = re.sub(r"(?<![^.])" + _ANY_WORD.pattern, "*", text).replace("]+", "]*")
    text += "*" * (not is_closed and bool(re.search(r"[\d\]]$", text)))  # it matches the start of a name
    choices = [one.split("|") if at % 2 else [one] for at, one in enumerate(re.split(r"\(([^()]*)\)", text))]
    if math.prod(map(len, choices)) > _MOST_ALTERNATIVES:
        return []
    patterns = ["".join(parts) for parts in itertools.product(*choices)]
    return patterns if all(map(_PLAIN_PATTERN.fullmatch, patterns)) else []
