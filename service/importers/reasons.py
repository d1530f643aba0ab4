"""Why a setting has no place in a spec. An import refuses those that change what is learnt."""

import re

from everstep.service.importers.source import Setting, Source
from everstep.service.spec.terms import note_on

# Each pattern is for the end of a setting's name, from a dot on. The first that fits counts.
_NOT_NEEDED = {
    r"_comment\w*": "it is a comment",
    r"compute_environment|machine_rank|num_machines|main_process_\w+|main_training_function|rdzv_backend|same_network"
    r"|gpu_ids|use_cpu|enable_cpu_affinity|deepspeed_(multinode_launcher|hostfile)|ddp_\w+|local_rank": (
        "Everstep places and starts the processes"
    ),
    r"tpu_\w+|downcast_bf16": "it is for TPUs",
    r"fp16\.(?!enabled)\w+": "with fp16, Everstep scales the loss itself",
    r"\w*gather_16bit_weights_on_model_save|zero3_save_16bit_model|\w*state_dict_type|save_safetensors": (
        "checkpoints are sharded, and the finished model is exported whole"
    ),
    r"zero3_init_flag|\w*cpu_ram_efficient_loading|\w*sync_module_states": "each rank loads only its part",
    r"overlap_comm|contiguous_gradients|\w+_bucket_size|sub_group_size|allgather_partitions|reduce_scatter|pin_memory"
    r"|round_robin_gradients|\w*(max_live_parameters|max_reuse_distance|persistence_threshold)|\w*ward_prefetch"
    r"|\w*auto_wrap_policy|\w*layer_cls_to_wrap|\w*use_orig_params|\w*limit_all_gathers|fsdp_version|use_reentrant"
    r"|zero_allow_untested_optimizer|zero_force_ds_cpu_optimizer|dataloader_\w+|dataset_(processes|num_proc)": (
        "it tunes the other tool's engine, and does not change the results"
    ),
    r"attn_implementation|\w+_attention|flash_attn_\w+|liger_\w+|lora_\w+_kernel|plugins|cut_cross_entropy": (
        "Everstep chooses its kernels"
    ),
    r"logging_steps|steps_per_print|wall_clock_breakdown|debug": "Everstep records every step and its time",
    r"auto_resume_from_checkpoints": "a job resumes the run in its output",
    r"strict|eval_sample_packing|remove_unused_columns": "it does not change the training",
    r"precompute_ref_log_probs": "the reference's log-probabilities are always computed first",
    r"dataset_prepared_path|preprocess_shards": "tokens are cached by content",
    r"model_type|tokenizer_type|is_\w+_derived_model|ds_type": "it is read from the files themselves",
    r"pad_token|pad_to_sequence_len": "rows are padded to data.seq_len, and padding is never trained on",
}
_APPROXIMATED = {
    r"load_in_[48]bit|gptq|bnb_\w+(\..*)?": note_on("load_in_8bit"),
    r"group_by_length": "Everstep's batches mix rows of all lengths.",
}
_NOT_CARRIED = {
    r"generate_samples|num_generation_samples|generation_\w+|eval_table_size|eval_max_new_tokens": (
        "Axolotl takes its prompts from the data. Give your own in train.samples."
    ),
    r"hub_\w+": note_on("hub_model_id"),
    r"wandb_\w+": "Everstep sends only metrics, to a run that it names after its own.",
    r"activation_checkpointing\.\w+": "It only tunes what the script turns on. Set parallel.recompute if it does.",
    r"nvme_path": "A spec does not name the folder for offloading.",
}


def explain_omission(setting: Setting) -> None:
    if why := _why_harmless(setting):
        setting.leave(why)
    else:
        setting.approximate(_look_up(setting, _APPROXIMATED) or "The importer knows no counterpart.")


def _why_harmless(setting: Setting) -> str | None:
    if setting.value in (None, "", [], {}):
        return "Not needed: it is empty."
    if why := _look_up(setting, _NOT_NEEDED):
        return f"Not needed: {why}."
    if setting.is_auto:
        return 'It is "auto": its value comes from the training script, or from the file that names this one.'
    if setting.value is False or (setting.is_off and _look_up(setting, _APPROXIMATED)):
        return "It is off, and a spec has no such field."
    return _look_up(setting, _NOT_CARRIED)


def _look_up(setting: Setting, reasons: dict[str, str]) -> str | None:
    return next((why for pattern, why in reasons.items() if re.search(rf"(^|\.)({pattern})$", setting.name)), None)


# Each pattern is for the start of a setting's name, up to a dot or an index.
_REFUSED = {
    r"rl|reward_model|process_reward_model|num_labels|diffusion\w*|kd_\w+|use_(dynamic_finetuning|eaft)"
    r"|label_smoothing\w*|z_loss\w*|rpo_alpha|dpo_(label_smoothing|use_weighting|norm_loss|loss_type)": note_on("rl"),
    r"processor_type|image_\w+|is_multimodal": "Everstep trains on text only.",
    r"special_tokens\.(?!pad_token)\w+|added_tokens_overrides|fix_untrained_tokens|eot_tokens": (
        "A spec only adds tokens, as `tokens` does. Save a changed tokenizer, and name it in model.tokenizer."
    ),
    r"default_system_message": "Put the message in the data, or in data.chat_template.",
    r"dataset_shard_\w+|dataset_exact_deduplication|min_sample_len": (
        "Everstep trains on all of the data. Save the part that you want as files."
    ),
    r"curriculum_sampling|curriculum_learning|data_efficiency": "Everstep shuffles the data, and has no curriculum.",
    r"resume_from_checkpoint": "Another tool's checkpoint cannot be resumed. Name its weights in base_model.",
    r"base_model_config|reinit_weights": "Name the model in model.from, and set model.init and model.overrides.",
    r"lisa_\w+|spectrum_\w+|freeze_\w+": "Name the weights to train in unfrozen_parameters. They never change.",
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
    r"metric_for_best_model|greater_is_better": "The best step is the one with the lowest eval loss.",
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
