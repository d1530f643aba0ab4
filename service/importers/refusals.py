"""Settings that change what is learnt, and that no spec can express. An import that left one out would mislead."""

import re

from everstep.service.importers.source import Setting, Source
from everstep.service.spec.terms import note_on

# Each pattern is for the start of a setting's name, up to a dot or an index.
_REFUSED = {
    r"rl|reward_model|process_reward_model|num_labels|diffusion\w*|kd_\w+|use_(dynamic_finetuning|eaft)"
    r"|label_smoothing\w*|z_loss\w*": note_on("rl"),
    r"processor_type|image_\w+|is_multimodal": "Everstep trains on text only.",
    r"special_tokens\.(?!pad_token)\w+|tokens|added_tokens_overrides|fix_untrained_tokens|eot_tokens": (
        "The tokenizer is used as it is. If it lacks these tokens, save a changed one, and name it in model.tokenizer."
    ),
    r"default_system_message": "Put the message in the data, or in data.chat_template.",
    r"dataset_shard_\w+|dataset_exact_deduplication|min_sample_len": (
        "Everstep trains on all of the data. Save the part that you want as files."
    ),
    r"curriculum_sampling|curriculum_learning|data_efficiency": "Everstep shuffles the data, and has no curriculum.",
    r"lora_model_dir": "An adapter cannot be loaded. Merge it into the model, and name that in model.from.",
    r"resume_from_checkpoint": "Another tool's checkpoint cannot be resumed. Name its weights in base_model.",
    r"base_model_config|reinit_weights": "Name the model in model.from, and set model.init and model.overrides.",
    r"unfrozen_parameters|lisa_\w+|spectrum_\w+|freeze_\w+": (
        "Everstep trains all weights, or LoRA's adapters and model.lora.train_modules."
    ),
    r"peft|peft_(use_dora|use_rslora|layers_\w+|layer_replication|init_lora_weights|trainable_token_indices)"
    r"|lora_(target_parameters|exclude_modules|rank_pattern|alpha_pattern)|relora\w*": note_on("use_dora"),
    r"loraplus_\w+|embedding_lr\w*|lr_groups": "All weights share one learning rate.",
    r"lr_quadratic_warmup|cosine_constant_lr_ratio|jagged_restart_\w+|lr_scheduler_kwargs": (
        "Everstep's schedules are cosine, linear, constant and wsd, each with a linear warm-up."
    ),
    r"optim_args|optim_target_modules|optimizer\.params\.amsgrad|grokfast_\w+": note_on("optimizer"),
    r"neftune_noise_alpha|progressive_layer_drop": note_on("neftune_noise_alpha"),
    r"qat|quantize_training|compression_training": "Everstep does not train for quantisation or pruning.",
    r"use_pose|s2_attention|sparse_attention": "Everstep uses the model's own attention and positions.",
    r"early_stopping_patience|load_best_model_at_end": "A run trains to its end, and exports its last step.",
    r"trainer_cls": "Give your own trainer to Everstep as a `command`.",
}
_REFUSED_WHEN_OFF = {
    "shuffle_merged_datasets": "Everstep always shuffles the data.",
    "optimizer.params.bias_correction": note_on("optimizer"),
}
_KERNEL_PLUGINS = re.compile(r"axolotl\.integrations\.(liger|cut_cross_entropy|kernels|lm_eval)\..*")


def refuse_what_changes_learning(source: Source) -> None:
    """Among the settings that the importers have neither carried nor explained."""
    for setting in (setting for setting in source.settings if not (setting.is_carried or setting.reason)):
        name = setting.name.removeprefix("deepspeed.")
        if setting.value is False and name in _REFUSED_WHEN_OFF:
            setting.refuse(_REFUSED_WHEN_OFF[name])
        elif setting.is_off or _is_in_disabled_section(source, setting):
            continue
        elif why := next((why for start, why in _REFUSED.items() if re.match(rf"({start})($|[.\[])", name)), None):
            setting.refuse(why)
        elif name == "plugins" and not all(_KERNEL_PLUGINS.fullmatch(item.text()) for item in setting.items()):
            setting.refuse("Everstep runs no plugins. Only those that swap kernels are safe to leave out.")


def _is_in_disabled_section(source: Source, setting: Setting) -> bool:
    parts = setting.name.split(".")
    switches = (source.given(".".join([*parts[:depth], "enabled"])) for depth in range(1, len(parts)))
    return any(switch and switch.value is False for switch in switches)
