"""Why a setting that no importer took has no place in a spec."""

import re

from everstep.service.importers.source import Setting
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
    r"strict|eval_sample_packing": "it does not change the training",
    r"dataset_prepared_path|preprocess_shards": "tokens are cached by content",
    r"model_type|tokenizer_type|is_\w+_derived_model|ds_type": "it is read from the files themselves",
    r"pad_token|pad_to_sequence_len": "rows are padded to data.seq_len, and padding is never trained on",
}
_APPROXIMATED = {
    r"load_in_[48]bit|gptq|bnb_\w+(\..*)?": note_on("load_in_4bit"),
    r"lora_dropout": note_on("lora_dropout"),
    r"group_by_length": "Everstep's batches mix rows of all lengths.",
}
_NOT_CARRIED = {
    r"evals_per_epoch": "The steps of an epoch depend on the data. Set train.eval_every_steps.",
    r"saves_per_epoch": "The steps of an epoch depend on the data. Set checkpoint.every_steps, or leave it at auto.",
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
