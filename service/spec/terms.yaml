# Other trainers' terms, and the spec fields that do the same. `make docs` writes docs/terms.md from this table, and an
# unknown field in a spec is looked up in it. A row with no `fields` has no counterpart. `also` is for errors only.
- topic: Model
  fields: [model.from]
  names: {TRL: [model_name_or_path], Axolotl: [base_model]}
  also: [model_name, model_id]
- topic: Model revision
  fields: [model.revision]
  names: {TRL: [model_revision], Axolotl: [revision_of_model]}
- topic: Tokenizer
  fields: [model.tokenizer]
  names: {Axolotl: [tokenizer_config], Megatron: [--tokenizer-model]}
- topic: Architecture
  fields: [model.overrides]
  note: Its keys are those of the model's config.json.
  names:
    TRL: [router_aux_loss_coef]
    Axolotl: [overrides_of_model_config, model_config]
    Megatron: [--num-layers, --hidden-size, --num-experts, --moe-aux-loss-coeff]
- topic: Context extension
  fields: [data.seq_len, model.overrides]
  note: Raise data.seq_len, and override max_position_embeddings and rope_theta or rope_scaling.
  names: {Axolotl: [rope_scaling], Megatron: [--max-position-embeddings, --rotary-base]}
  also: [rope_theta, rope_parameters]
- topic: LoRA
  fields: [model.lora]
  names: {TRL: [use_peft, peft_config], Axolotl: [adapter]}
- topic: LoRA rank and alpha
  fields: [model.lora.rank, model.lora.alpha]
  names: {TRL: [lora_r, lora_alpha], Axolotl: [lora_r, lora_alpha]}
  also: [r, lora_rank]
- topic: LoRA dropout
  fields: [model.lora.dropout]
  names: {TRL: [lora_dropout], Axolotl: [lora_dropout]}
- topic: LoRA targets
  fields: [model.lora.targets]
  names: {TRL: [lora_target_modules], Axolotl: [lora_target_modules, lora_target_linear]}
  also: [target_modules]
- topic: Modules trained beside LoRA
  fields: [model.lora.train_modules]
  names: {TRL: [lora_modules_to_save], Axolotl: [lora_modules_to_save]}
  also: [modules_to_save]
- topic: Going on from an adapter
  fields: [model.lora.from]
  names: {Axolotl: [lora_model_dir]}
  also: [adapter_name_or_path]
- topic: New tokens
  fields: [model.new_tokens]
  names: {Axolotl: [special_tokens]}
  also: [add_tokens, add_special_tokens, additional_special_tokens, resize_vocab]
- topic: QLoRA
  fields: [model.lora.quantize]
  note: Set it to nf4, and give the model's unquantised weights.
  names: {TRL: [load_in_4bit], Axolotl: [load_in_4bit]}
  also: [qlora, quantization_config]
- topic: Frozen layers
  fields: [model.freeze, model.train_only]
  names: {Axolotl: [unfrozen_parameters, peft_layers_to_transform]}
  also: [layers_to_transform, freeze_layers]
- topic: Training data
  fields: [data.train]
  names: {TRL: [dataset_name, train_dataset], Axolotl: [datasets, pretraining_dataset], Megatron: [--data-path]}
  also: [dataset]
- topic: Validation data
  fields: [data.eval]
  names: {TRL: [eval_dataset], Axolotl: [val_set_size, test_datasets], Megatron: [--valid-data-path]}
- topic: Length of an evaluation
  fields: [data.eval_tokens]
  note: Set it to the batches x train.global_batch_size x data.seq_len.
  names: {Megatron: [--eval-iters]}
  also: [val_max_steps, limit_val_batches]
- topic: Text column
  fields: [data.train.text_column]
  names: {TRL: [dataset_text_field], Megatron: [--json-keys]}
  also: [text_column_name]
- topic: Chat template
  fields: [data.chat_template]
  names: {TRL: [chat_template_path], Axolotl: [chat_template_jinja]}
- topic: Sequence length
  fields: [data.seq_len]
  names: {TRL: [max_length], Axolotl: [sequence_len], Megatron: [--seq-length]}
  also: [max_seq_length, max_seq_len, sequence_length, context_length]
- topic: Sequence packing
  fields: [data.pack]
  names: {TRL: [packing], Axolotl: [sample_packing]}
- topic: Document masking
  fields: [data.separate_documents]
  names: {Megatron: [--reset-attention-mask, --reset-position-ids]}
- topic: Truncation
  fields: [data.too_long]
  names: {TRL: [truncation_mode], Axolotl: [excess_length_strategy]}
- topic: Length in steps
  fields: [train.steps]
  names: {TRL: [max_steps], Axolotl: [max_steps], DeepSpeed: [total_num_steps], Megatron: [--train-iters]}
- topic: Length in tokens
  fields: [train.tokens]
  note: Set it to the samples x data.seq_len.
  names: {Megatron: [--train-samples]}
  also: [max_tokens, train_tokens, total_tokens]
- topic: Length in epochs
  fields: [train.epochs]
  names: {TRL: [num_train_epochs], Axolotl: [num_epochs]}
- topic: Global batch size
  fields: [train.global_batch_size]
  names: {Axolotl: [batch_size], DeepSpeed: [train_batch_size], Megatron: [--global-batch-size]}
- topic: Micro-batch size
  fields: [train.micro_batch_size]
  note: Evaluation uses it too.
  names:
    TRL: [per_device_train_batch_size, per_device_eval_batch_size]
    Axolotl: [micro_batch_size]
    DeepSpeed: [train_micro_batch_size_per_gpu]
    Megatron: [--micro-batch-size]
- topic: Gradient accumulation
  fields: [train.global_batch_size]
  note: Set it to micro-batch size x accumulation steps x data-parallel size, and Everstep accumulates as needed.
  names:
    TRL: [gradient_accumulation_steps]
    Axolotl: [gradient_accumulation_steps]
    DeepSpeed: [gradient_accumulation_steps]
  also: [gradient_accumulation, grad_accum, grad_accum_steps]
- topic: Batch size ramp-up
  fields: [train.batch_ramp]
  names: {Megatron: [--rampup-batch-size]}
- topic: Mixed precision
  fields: [train.precision]
  names:
    TRL: [bf16, fp16]
    Axolotl: [bf16, fp16, fp8]
    FSDP: [mixed_precision, mp_policy]
    DeepSpeed: [bf16.enabled, fp16.enabled]
    Megatron: [--bf16, --fp16]
  also: [dtype, torch_dtype]
- topic: Learning rate
  fields: [train.lr]
  names: {TRL: [learning_rate], Axolotl: [learning_rate], DeepSpeed: [optimizer.params.lr], Megatron: [--lr]}
- topic: Learning rate schedule
  fields: [train.schedule]
  names: {TRL: [lr_scheduler_type], Axolotl: [lr_scheduler], DeepSpeed: [scheduler], Megatron: [--lr-decay-style]}
- topic: Warm-up
  fields: [train.warmup_steps]
  note: Write a ratio as a percentage, such as 10%.
  names: {TRL: [warmup_steps], Axolotl: [warmup_ratio], DeepSpeed: [warmup_num_steps], Megatron: [--lr-warmup-iters]}
- topic: Learning rate decay
  fields: [train.min_lr, train.decay_steps]
  note: train.min_lr is a rate, never a ratio, and train.decay_steps leaves out the warm-up.
  names: {Axolotl: [cosine_min_lr_ratio], DeepSpeed: [cos_min_ratio], Megatron: [--min-lr, --lr-decay-iters]}
- topic: Shape of WSD's decay
  fields: [train.wsd_decay]
  note: Megatron's minus_sqrt and torchtitan's sqrt are 1-sqrt.
  names: {Megatron: [--lr-wsd-decay-style]}
  also: [decay_type, decay_style]
- topic: z-loss
  fields: [train.z_loss, train.router_z_loss]
  names: {Megatron: [--moe-z-loss-coeff]}
  also: [z_loss_multiplier, router_z_loss_coef]
- topic: Initial weights
  fields: [model.scaled_init, model.overrides]
  note: The deviation is the config's initializer_range.
  names: {Megatron: [--init-method-std]}
- topic: AdamW's settings
  fields: [train.betas, train.eps]
  names:
    TRL: [adam_beta1, adam_beta2, adam_epsilon]
    Axolotl: [adam_beta1, adam_beta2, adam_epsilon]
    DeepSpeed: [optimizer.params.betas, optimizer.params.eps]
    Megatron: [--adam-beta1, --adam-beta2, --adam-eps]
- topic: Optimizer
  fields: [train.optimizer]
  note: Everstep has plain AdamW and Muon.
  names: {TRL: [optim], Axolotl: [optimizer], DeepSpeed: [optimizer.type], Megatron: [--optimizer]}
- topic: Weight decay
  fields: [train.weight_decay, train.no_weight_decay]
  names: {DeepSpeed: [optimizer.params.weight_decay], Megatron: [--weight-decay]}
- topic: Gradient clipping
  fields: [train.clip_grad_norm]
  names: {TRL: [max_grad_norm], Axolotl: [max_grad_norm], DeepSpeed: [gradient_clipping], Megatron: [--clip-grad]}
- topic: Evaluation interval
  fields: [train.eval_every_steps]
  note: It is a number of steps, or a share of the run, such as 25%.
  names: {TRL: [eval_steps, eval_strategy], Axolotl: [eval_steps, evals_per_epoch], Megatron: [--eval-interval]}
- topic: Early stopping
  fields: [train.early_stopping.patience, train.early_stopping.min_delta]
  names: {TRL: [early_stopping_patience, early_stopping_threshold], Axolotl: [early_stopping_patience]}
- topic: Best checkpoint
  fields: [checkpoint.keep_best]
  note: The last step is in model/. `everstep export OUTPUT DEST --step best` gives the best.
  names: {TRL: [load_best_model_at_end, metric_for_best_model], Axolotl: [load_best_model_at_end]}
- topic: Data parallelism (DP)
  fields: [resources.devices]
  note: The data-parallel size is devices / (tp x pp x cp).
  names: {FSDP: [num_processes]}
  also: [dp, data_parallel_size, world_size, num_gpus, gpus, nproc_per_node]
- topic: ZeRO, FSDP
  fields: [parallel.zero]
  note: FULL_SHARD is stage 3, SHARD_GRAD_OP is 2, a distributed optimizer is 1, and NO_SHARD (DDP) is 0.
  names:
    TRL: [fsdp, deepspeed]
    Axolotl: [fsdp_config, deepspeed]
    FSDP: [sharding_strategy, reshard_after_forward]
    DeepSpeed: [zero_optimization.stage]
    Megatron: [--use-distributed-optimizer]
  also: [zero_optimization, zero_stage, fsdp_version, deepspeed_config]
- topic: HSDP (hybrid sharding)
  fields: [parallel.shard_size]
  note: It is the number of ranks that shard one copy of the state.
  names:
    Axolotl: [dp_shard_size, dp_replicate_size]
    FSDP: [HYBRID_SHARD]
    DeepSpeed: [mics_shard_size]
    Megatron: [--num-distributed-optimizer-instances]
  also: [hsdp]
- topic: Tensor parallelism (TP)
  fields: [parallel.tp]
  note: TP always includes Megatron's sequence parallelism.
  names:
    TRL: [parallelism_config.tp_size]
    Axolotl: [tensor_parallel_size]
    DeepSpeed: [tensor_parallel.autotp_size]
    Megatron: [--tensor-model-parallel-size, --sequence-parallel]
  also: [tp_size, tensor_parallel]
- topic: Pipeline parallelism (PP)
  fields: [parallel.pp]
  names: {DeepSpeed: [pipeline.stages], Megatron: [--pipeline-model-parallel-size]}
  also: [pp_size, pipeline_parallel_size]
- topic: Virtual pipeline stages
  fields: [parallel.schedule]
  note: The interleaved schedule gives each rank two stages.
  names: {Megatron: [--num-layers-per-virtual-pipeline-stage]}
- topic: Context parallelism (CP)
  fields: [parallel.cp]
  names:
    TRL: [parallelism_config.cp_size]
    Axolotl: [context_parallel_size]
    DeepSpeed: [sequence_parallel_size]
    Megatron: [--context-parallel-size]
  also: [cp_size, sequence_parallel_degree]
- topic: Expert parallelism (EP) for MoE
  fields: [parallel.ep]
  names: {Axolotl: [expert_parallel_size], DeepSpeed: [ep_size], Megatron: [--expert-model-parallel-size]}
- topic: Activation checkpointing
  fields: [parallel.recompute]
  names:
    TRL: [gradient_checkpointing]
    Axolotl: [gradient_checkpointing]
    FSDP: [activation_checkpointing]
    DeepSpeed: [activation_checkpointing]
    Megatron: [--recompute-granularity]
- topic: Offloading
  fields: [parallel.offload]
  names:
    Axolotl: [offload_params]
    FSDP: [cpu_offload, offload_policy]
    DeepSpeed: [offload_optimizer, offload_param]
    Megatron: [--optimizer-cpu-offload]
- topic: torch.compile
  fields: [parallel.compile]
  names: {TRL: [torch_compile], Axolotl: [torch_compile]}
- topic: Output folder
  fields: [output]
  names: {TRL: [output_dir], Axolotl: [output_dir], Megatron: [--save]}
- topic: Resuming
  fields: [output, fork_from]
  note: A job resumes the run in its output, or forks another. A fork can also begin with a torch.distributed.checkpoint.
  names: {TRL: [resume_from_checkpoint], Axolotl: [auto_resume_from_checkpoints], Megatron: [--load]}
- topic: Checkpoint interval
  fields: [checkpoint.every_steps]
  note: It is a number of steps, or a share of the run, such as 25%.
  names: {TRL: [save_steps, save_strategy], Axolotl: [save_steps, saves_per_epoch], Megatron: [--save-interval]}
- topic: Checkpoint retention
  fields: [checkpoint.keep]
  names: {TRL: [save_total_limit], Axolotl: [save_total_limit]}
- topic: Experiment tracking
  fields: [tracking]
  names: {TRL: [report_to], Axolotl: [wandb_project, use_tensorboard], Megatron: [--wandb-project, --tensorboard-dir]}

- topic: Other quantisation
  note: Everstep quantises frozen weights only to NF4, with model.lora.quantize.
  names: {TRL: [load_in_8bit], Axolotl: [load_in_8bit, gptq]}
- topic: DoRA, rsLoRA
  note: Everstep has plain LoRA only, with one rank for all of its linear layers.
  names: {TRL: [use_dora, use_rslora], Axolotl: [peft_use_dora, peft_use_rslora]}
- topic: DPO, KTO
  fields: [train.objective, train.beta]
  note: DPO has the sigmoid loss alone. Other preference losses, online RL and label smoothing are not built.
  names: {TRL: [loss_type, label_smoothing_factor], Axolotl: [rl, rl_beta, reward_model]}
- topic: Distillation
  fields: [train.teacher]
  names: {TRL: [teacher_model_name_or_path]}
- topic: Loss on prompts
  note: A chat trains only the assistant's turns, or with data.train_on only the last. Tokenised records may bring their own labels.
  names: {TRL: [assistant_only_loss, completion_only_loss], Axolotl: [train_on_inputs, roles_to_train]}
- topic: NEFTune
  note: Everstep adds no noise to the model.
  names: {TRL: [neftune_noise_alpha], Axolotl: [neftune_noise_alpha]}
- topic: Kernels
  note: Everstep chooses its kernels, and uses flash attention on GPUs in 16 or 8 bits.
  names: {TRL: [attn_implementation, use_liger_kernel], Axolotl: [flash_attention], Megatron: [--use-flash-attn]}
- topic: Wrapping, buckets, overlap
  note: Everstep shards block by block, and overlaps that traffic with compute.
  names:
    FSDP: [auto_wrap_policy, backward_prefetch]
    DeepSpeed: [overlap_comm, reduce_bucket_size]
    Megatron: [--overlap-grad-reduce]
- topic: Logging interval
  note: Everstep records every step.
  names: {TRL: [logging_steps], Axolotl: [logging_steps], DeepSpeed: [steps_per_print], Megatron: [--log-interval]}
- topic: Uploading to the hub
  note: Everstep does not upload. The finished model is in the output's model folder.
  names: {TRL: [push_to_hub, hub_model_id], Axolotl: [hub_model_id]}
