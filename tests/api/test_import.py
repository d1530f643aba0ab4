import json
import re
import textwrap

import pytest
import yaml

from everstep.service.importers.importing import import_config
from everstep.service.spec.documents import parse_document
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.errors import InputError
from tests.support.commands import without_modules
from tests.support.specs import SHARED, merged, needs_shared

SMALLEST = {"name": "a", "model": {"from": "a"}, "data": {"train": "a"}}
AXOLOTL = "base_model: Org/Name\n"


@pytest.fixture
def imported(tmp_path):
    """The spec, which is valid and is what the printed YAML says; the reasons by setting; and the notes."""

    def run(config, processes=None):
        file = tmp_path / "config"
        file.write_text(textwrap.dedent(config) if isinstance(config, str) else json.dumps(config, indent="\t"))
        result = import_config(file, processes)
        JobSpec.model_validate(merged(SMALLEST, result.spec))
        assert parse_document(result.as_yaml(), "the output") == result.spec
        return result.spec, {entry.setting: entry.reason for entry in result.not_carried}, " ".join(result.notes)

    return run


def field(spec, name):
    for key in name.split("."):
        spec = spec.get(key) if spec else None
    return spec


def test_deepspeed_alone_brings_its_own_defaults(imported):
    spec, left, notes = imported(
        {
            "train_micro_batch_size_per_gpu": 2,
            "gradient_accumulation_steps": 4,
            "fp16": {"enabled": True, "hysteresis": 2},
            "optimizer": {"type": "Adam", "params": {"lr": 1e-4}},
            "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": 3e-4, "total_num_steps": 5000}},
            "zero_optimization": {"stage": 2, "offload_param": {"device": "nvme"}},
        }
    )
    batch = {"micro_batch_size": 2, "global_batch_size": 8, "precision": "fp16", "clip_grad_norm": 1}
    adam = {"lr": 3e-4, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0}
    schedule = {"schedule": "linear", "warmup_steps": 1000, "steps": 5000, "min_lr": 0}
    assert spec == {"train": batch | adam | schedule, "parallel": {"zero": 2}}
    assert set(left) == {"fp16.hysteresis", "optimizer.params.lr", "zero_optimization.offload_param.device"}
    assert "x 1 replica: that is assumed" in notes


def test_auto_sets_nothing_and_is_listed(imported):
    config = {"train_batch_size": "auto", "gradient_clipping": "auto", "bf16": {"enabled": "auto"}}
    spec, left, _ = imported(config | {"zero_optimization": {"stage": 1}})
    assert spec == {"parallel": {"zero": 1}}
    assert list(left) == ["train_batch_size", "gradient_clipping", "bf16.enabled"]


def test_processes_of_one_parallel_group_share_their_rows(imported):
    config = AXOLOTL + "micro_batch_size: 3\ngradient_accumulation_steps: 5\ntensor_parallel_size: 2\n"
    spec, _, notes = imported(config + "context_parallel_size: 2", processes=8)
    assert (spec["train"]["global_batch_size"], spec["resources"]) == (30, {"devices": 8})
    assert "assumed" not in notes
    spec, _, _ = imported(config + "dp_shard_size: 4")
    assert (spec["train"]["global_batch_size"], spec["resources"]) == (60, {"devices": 8})
    with pytest.raises(InputError, match="does not divide its 3 processes"):
        imported(config, processes=3)


@pytest.mark.parametrize(
    ("setting", "zero"),
    [
        ("fsdp_sharding_strategy: SHARD_GRAD_OP", 2),
        ("fsdp_sharding_strategy: 1", 3),
        ("fsdp_sharding_strategy: 3", 0),
        ("fsdp_reshard_after_forward: false", 2),
        ("fsdp_reshard_after_forward: HYBRID_SHARD_ZERO2", 2),
        ("fsdp_version: 2", 3),
    ],
)
def test_fsdp_strategy_becomes_its_stage(imported, setting, zero):
    spec, left, _ = imported(f"distributed_type: FSDP\nmixed_precision: no\nfsdp_config:\n  {setting}")
    assert spec == {"train": {"precision": "fp32"}, "parallel": {"zero": zero}}
    assert ("groups" in str(left)) == ("HYBRID" in setting)


def test_accelerate_gives_the_processes_to_the_deepspeed_file_that_it_names(imported, tmp_path):
    (tmp_path / "ds.json").write_text('{"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3}')
    spec, left, _ = imported("""
        distributed_type: DEEPSPEED
        num_processes: 4
        mixed_precision: bf16
        deepspeed_config: {deepspeed_config_file: ds.json}
        fsdp_config: {fsdp_offload_params: true}
    """)
    assert spec["train"] == {"precision": "bf16", "micro_batch_size": 2, "global_batch_size": 24, "clip_grad_norm": 1}
    assert spec["parallel"] == {"zero": 0}
    assert list(left) == ["fsdp_config.fsdp_offload_params"]


def test_axolotl_with_the_deepspeed_file_that_it_names(imported, tmp_path):
    deepspeed = {"zero_optimization": {"stage": 3}, "gradient_clipping": 0.5, "bf16": {"enabled": "auto"}}
    (tmp_path / "ds.json").write_text(json.dumps(deepspeed))
    spec, left, _ = imported("""
        base_model: Org/Name
        datasets:
          - {path: Org/Chats, type: chat_template, split: train, field_messages: messages}
          - {path: json, data_files: [a.jsonl, b.jsonl], type: alpaca}
        val_set_size: 0.02
        adapter: qlora
        lora_r: 8
        lora_alpha: 32
        lora_target_modules: [q_proj, k_proj]
        lora_modules_to_save: [lm_head]
        learning_rate: 1e-3
        learning_rate: 2e-4
        cosine_min_lr_ratio: 0.1
        adam_beta2: 0.98
        max_steps: 200
        num_epochs: 3
        warmup_ratio: 0.1
        save_steps: 0.25
        max_grad_norm: 1.0
        bf16: true
        deepspeed: ds.json
        wandb_project: tuning
        wandb_name: "1e5"
    """)
    lora = {"rank": 8, "alpha": 32, "targets": ["q_proj", "k_proj"], "train_modules": ["lm_head"]}
    lora["quantize"] = "nf4"
    rows = {"format": "chat", "eval": 0.02, "seq_len": 512, "pack": False, "too_long": "drop"}
    adam = {"lr": 2e-4, "min_lr": 2e-5, "betas": [0.9, 0.98], "weight_decay": 0, "clip_grad_norm": 0.5}
    steps = {"steps": 200, "warmup_steps": 20, "micro_batch_size": 1, "global_batch_size": 1}
    assert spec == {
        "name": "config",
        "model": {"from": "Org/Name", "lora": lora},
        "data": {"train": ["Org/Chats", "a.jsonl", "b.jsonl"], **rows},
        "train": adam | steps | {"precision": "bf16", "seed": 42, "objective": "next_token"},
        "parallel": {"zero": 3},
        "checkpoint": {"every_steps": 50},
        "tracking": {"wandb": {"project": "tuning", "name": "1e5"}},
    }
    overridden = ["learning_rate", "num_epochs", "max_grad_norm"]
    assert list(left) == [*overridden, "ds.json: bf16.enabled"]
    assert left["learning_rate"] == "Line 12 is overridden by line 13."


@pytest.mark.parametrize(
    ("settings", "name", "value", "listed"),
    [
        ("lr_scheduler: constant\nwarmup_steps: 9", "train.warmup_steps", 0, ["warmup_steps"]),
        ("lr_scheduler: constant_with_warmup\nwarmup_steps: 9", "train.warmup_steps", 9, []),
        ("warmup_ratio: 0.1", "train.warmup_steps", "10%", []),
        ("num_epochs: 3\nevals_per_epoch: 2\nval_set_size: 0.1", "train.eval_every_steps", "16.666666%", []),
        ("evals_per_epoch: 2", "train.eval_every_steps", None, ["evals_per_epoch"]),
        ("saves_per_epoch: 1", "checkpoint.every_steps", "100%", []),
        ("max_steps: 50\nsaves_per_epoch: 4", "checkpoint.every_steps", 13, []),
        ("save_steps: 0.29", "checkpoint.every_steps", "29%", []),
        ("optimizer: muon", "train.optimizer", "muon", []),
        ("adapter: lora\nload_in_4bit: true", "model.lora.quantize", "nf4", []),
        ("adapter: lora\nlora_dropout: 0.05", "model.lora.dropout", 0.05, []),
        ("adapter: lora\nlora_dropout: 0.05\nrl: dpo", "model.lora.dropout", None, ["lora_dropout"]),
        ("adapter: lora\nlora_model_dir: old\nlora_r: 4", "model.lora", {"from": "old"}, ["lora_r"]),
        ("adapter: lora\npeft_layers_to_transform: [0, 3]", "model.train_only", ["layers.0", "layers.3"], []),
        ("tokens: [a]\nspecial_tokens: {additional_special_tokens: [b]}", "model.new_tokens", ["b", "a"], []),
        (
            "unfrozen_parameters: [^lm_head.weight$, 'model.layers.[0-9]+.mlp.(up|down)_proj', model.layers.2.*, h.1]",
            "model.train_only",
            ["lm_head.weight", "model.layers.*.mlp.up_proj", "model.layers.*.mlp.down_proj", "model.layers.2", "h.1*"],
            [],
        ),
        ("datasets: [{path: a, type: chat_template}]", "train.objective", "next_token", []),
        ("rl: dpo\nrl_beta: 0.3", "train.beta", 0.3, []),
        ("rl: kto\nkto_desirable_weight: 1.0", "train.objective", "kto", []),
        (
            "rl: dpo\ndatasets: [{path: a, type: chatml.intel}]",
            "data.train.columns",
            {"prompt": "question"},
            ["datasets[0].type"],
        ),
        (
            "rl: dpo\ndatasets: [{path: a, type: chat_template.default, field_messages: talk, field_chosen: good}]",
            "data.train.columns",
            {"messages": "talk", "chosen": "good"},
            [],
        ),
        (
            "datasets: [{path: a, type: {field_instruction: question, field_output: answer, format: '{instruction}'}}]",
            "data.train.columns",
            {"prompt": "question", "completion": "answer"},
            ["datasets[0].type.format"],
        ),
        ("field_messages: talk\ndatasets: [{path: a}]", "data.train.columns", {"messages": "talk"}, []),
        (
            "kd_trainer: true\nkd_temperature: 1\nplugins: [axolotl.integrations.kd.KDPlugin]",
            "train.objective",
            "distill",
            ["kd_trainer", "plugins"],
        ),
        ("early_stopping_patience: 2", "train.early_stopping", {"patience": 2}, []),
        ("load_best_model_at_end: true", "checkpoint.keep_best", True, ["load_best_model_at_end"]),
        ("roles_to_train: [assistant]\ntrain_on_eos: turn", "priority", None, []),
        ("chat_template: tokenizer_default", "data.chat_template", None, []),
        ("chat_template: chatml\ndatasets: [{path: a, type: completion}]", "data.format", "text", ["chat_template"]),
        (
            "chat_template: llama3\ntokenizer_config: meta-llama/Meta-Llama-3-8B-Instruct",
            "data.chat_template",
            None,
            ["chat_template"],
        ),
        ("test_datasets: [{path: held.jsonl}]", "data.eval", "held.jsonl", []),
        ("test_datasets: [{path: held.jsonl, split: train}]", "data.eval", "held.jsonl", []),
        ("test_datasets: [{path: Org/Held, split: train}]", "data.eval", {"path": "Org/Held", "split": "train"}, []),
        ("test_datasets: [{path: Org/Held}]", "data.eval", {"path": "Org/Held", "split": "test"}, []),
        (
            "datasets: [{path: Org/Talks, name: short, split: train_sft, revision: v2}]",
            "data.train",
            {"path": "Org/Talks", "config": "short", "split": "train_sft", "revision": "v2"},
            [],
        ),
        (
            "datasets: [{path: O/T, name: [a, b], split: train+more}]",
            "data.train",
            [{"path": "O/T", "config": name} | split for name in "ab" for split in ({}, {"split": "more"})],
            [],
        ),
        ("datasets: [{path: a, chat_template_jinja: '{{ x }}'}]", "data.chat_template", "{{ x }}", []),
        ("datasets: [{path: a, roles: {user: [human]}, roles_to_train: [gpt]}]", "data.train", "a", []),
        ("max_steps: 400\nwarmup_steps: 0.1", "train.warmup_steps", 40, []),
        ("max_steps: 45\nwarmup_steps: 0.1", "train.warmup_steps", 5, []),
        ("max_steps: 45\nwarmup_ratio: 0.1", "train.warmup_steps", 4, []),
        ("max_steps: 20000", "train.warmup_steps", 100, []),
        ("max_steps: 1000", "train.warmup_steps", 30, []),
        ("warmup_steps: 1", "train.warmup_steps", 2, []),
        ("warmup_steps: 0", "train.warmup_steps", 0, []),
        ("adapter: lora\nlora_target_linear: true", "model.lora", {"rank": 8, "alpha": 8, "targets": "all-linear"}, []),
        (
            "rl:\npeft_use_dora: false\nneftune_noise_alpha: 0",
            "priority",
            None,
            ["rl", "peft_use_dora", "neftune_noise_alpha"],
        ),
        ("plugins: [axolotl.integrations.liger.LigerPlugin]", "priority", None, ["plugins"]),
        ("lora_r: 8", "model.lora", None, ["lora_r"]),
        ("deepspeed: absent.json", "parallel.zero", None, ["deepspeed"]),
        ("deepspeed: {zero_optimization: {stage: 1}}", "parallel.zero", 1, []),
        ("fsdp: [shard_grad_op, auto_wrap]", "parallel.zero", 2, []),
        ("bf16: auto\nfp16: true", "train.precision", "fp16", ["bf16"]),
        ("wandb_project: a\nwandb_mode: disabled", "tracking", None, ["wandb_project", "wandb_mode"]),
        ("datasets: [{path: a, type: completion}]\ntrain_on_inputs: true", "data.format", "text", []),
        ("datasets: [{path: a.csv, type: completion, field: body}]", "data.train.text_column", "body", []),
        ("pretraining_dataset: [{path: Org/Web, text_column: content}]", "data.train.text_column", "content", []),
        ('"odd\\npriority: 9": 1', "priority", None, ["odd\npriority: 9"]),
    ],
)
def test_axolotl_setting_is_carried_or_listed(imported, settings, name, value, listed):
    spec, left, _ = imported(AXOLOTL + settings)
    assert (field(spec, name), list(left)) == (value, listed)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ("rl: orpo", "rl"),
        ("rl: dpo\ndpo_label_smoothing: 0.1", "dpo_label_smoothing"),
        ("rl: kto\nkto_desirable_weight: 2", "kto_desirable_weight"),
        ("kd_trainer: true\nkd_ce_alpha: 0.1", "kd_ce_alpha"),
        ("metric_for_best_model: bleu", "metric_for_best_model"),
        ("reward_model: true", "reward_model"),
        ("train_on_inputs: true", "train_on_inputs"),
        ("chat_template: chatml", "chat_template"),
        ("chat_template: llama3\ntokenizer_config: meta-llama/Llama-3.1-8B-Instruct", "chat_template"),
        ("datasets: [{path: a, type: chat_template, chat_template: gemma}]", "datasets[0].chat_template"),
        ("resume_from_checkpoint: out/checkpoint-500", "resume_from_checkpoint"),
        ("val_set_size: 500", "val_set_size"),
        ("roles_to_train: [user]", "roles_to_train"),
        ("train_on_eos: none", "train_on_eos"),
        ("train_on_eot: false", "train_on_eot"),
        ("field_messages: talk", "field_messages"),
        ("split_thinking: true", "split_thinking"),
        ("datasets: [{path: a, type: chatml.intel}]", "datasets[0].type"),
        ("datasets: [{path: a, type: {system_prompt: Be kind}}]", "datasets[0].type.system_prompt"),
        ("datasets: [{path: a, type: alpaca, field: body}]", "datasets[0].field"),
        ("datasets: [{path: a, roles_to_train: [assistant, user]}]", "datasets[0].roles_to_train"),
        ("datasets: [{path: a, train_on_eos: last}]", "datasets[0].train_on_eos"),
        ("datasets: [{path: a, shards: 10}]", "datasets[0].shards"),
        ("datasets: [{path: a.jsonl, split: 'train[:10%]'}]", "datasets[0].split"),
        ("datasets: [{path: Org/Talks, data_files: a.jsonl, ds_type: json}]", "datasets[0].data_files"),
        ("chat_template_jinja: a\ndatasets: [{path: a, chat_template_jinja: b}]", "datasets[0].chat_template_jinja"),
        ("special_tokens: {pad_token: a, eos_token: b}", "special_tokens.eos_token"),
        ("unfrozen_parameters: ['^lm_head.weight$[:32000]']", "unfrozen_parameters"),
        ("unfrozen_parameters: ['(?!lm_head)']", "unfrozen_parameters"),
        ("adapter: llama-adapter", "adapter"),
        ("adapter: lora\npeft_use_dora: true", "peft_use_dora"),
        ("adapter: lora\nlora_target_modules: 'layers.[0-3].*'", "lora_target_modules"),
        ("adapter: lora\nlora_target_linear: true\nlora_target_modules: [lm_head]", "lora_target_modules"),
        ("optimizer: lion_8bit", "optimizer"),
        ("optimizer: schedule_free_adamw", "optimizer"),
        ("lr_scheduler: one_cycle", "lr_scheduler"),
        ("lr_groups: [{name: a}]", "lr_groups[0].name"),
        ("neftune_noise_alpha: 5", "neftune_noise_alpha"),
        ("shuffle_merged_datasets: false", "shuffle_merged_datasets"),
        ("plugins: [axolotl.integrations.kd.KDPlugin]", "plugins"),
        ("deepspeed: {curriculum_learning: {enabled: true}}", "deepspeed.curriculum_learning.enabled"),
        ({"optimizer": {"type": "Lamb"}}, "optimizer.type"),
        (
            {"optimizer": {"type": "Adam", "params": {"adam_w_mode": False, "weight_decay": 1}}},
            "optimizer.params.adam_w_mode",
        ),
        ({"scheduler": {"type": "OneCycle"}}, "scheduler.type"),
    ],
)
def test_setting_that_changes_what_is_learnt_is_refused_by_name(imported, settings, name):
    with pytest.raises(InputError, match="change what is learnt") as refusal:
        imported(AXOLOTL + settings if isinstance(settings, str) else settings)
    assert re.findall(r"config line \d+: (\S+) is ", str(refusal.value)) == [name]


def test_refusal_exits_2_names_every_setting_and_prints_no_spec(everstep, tmp_path):
    (file := tmp_path / "dpo.yml").write_text(AXOLOTL + "rl: ipo\ndatasets: [{path: a, type: chatml.intel}]")
    done = everstep("import", file)
    assert (done.status, done.out) == (2, "")
    assert ('line 2: rl is "ipo"' in done.err, "line 3: datasets[0].type" in done.err) == (True, True)


def test_section_that_is_disabled_changes_nothing(imported):
    spec, left, _ = imported({"train_batch_size": 8, "curriculum_learning": {"enabled": False, "min_difficulty": 8}})
    assert (spec["train"]["global_batch_size"], len(left)) == (8, 2)


def test_what_only_approximates_the_other_tool_comes_first_among_the_notes(imported):
    _, _, notes = imported(AXOLOTL + "logging_steps: 1\nadapter: lora\nload_in_8bit: true\nnew_trick: 1")
    assert re.match(r"Check load_in_8bit: Everstep quantises .* only to NF4.* Check new_trick: The importer", notes)


@pytest.mark.parametrize(("params", "decay"), [({}, 0), ({"torch_adam": True}, 0.01)])
def test_weight_decay_is_the_default_of_the_adamw_that_deepspeed_would_use(imported, params, decay):
    assert imported({"optimizer": {"type": "AdamW", "params": params}})[0]["train"]["weight_decay"] == decay


@pytest.mark.parametrize(("kind", "lr"), [("WarmupDecayLR", 1e-3), ("WarmupLR", 2e-5)])
def test_scheduler_with_no_peak_has_deepspeeds(imported, kind, lr):
    spec, _, _ = imported({"optimizer": {"type": "AdamW", "params": {"lr": 2e-5}}, "scheduler": {"type": kind}})
    assert spec["train"]["lr"] == lr


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ('{"zero_optimization": {\n"stage": 1,\n"stage": 2}}', "line 2: zero_optimization.stage is given twice"),
        ({"zero_optimization": {"stage": 4}}, "line 3: zero_optimization.stage does not fit"),
        ({"zero_optimization": True}, "line 2: zero_optimization cannot be true"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, "line 6: fp16.enabled"),
        (
            {"train_batch_size": 9, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2},
            "line 2: train_batch_size cannot be 9",
        ),
        ('{"train_batch_size": 8\n"bf16": {}}', "line 2 is not valid JSON"),
        (AXOLOTL + "learning_rate: 0,001", 'line 2: learning_rate cannot be "0,001"'),
        (AXOLOTL + "datasets:\n- type: alpaca", r"line 3: .*datasets\[0\] lacks"),
        ("name: a\nmodel: b\ndata: c", "is no DeepSpeed, Accelerate or Axolotl"),
        ("", "is empty"),
    ],
)
def test_bad_input_names_file_line_and_cause(imported, config, problem):
    with pytest.raises(InputError, match=f"config {problem}"):
        imported(config)


def test_command_prints_yaml_or_json_and_exits_2_on_bad_input(tmp_path):
    file = tmp_path / "launch.yaml"
    file.write_text("distributed_type: MULTI_GPU\r\nmachine_rank: 0\r\n", encoding="utf-16")
    text, as_json, missing = (
        without_modules(["torch", "ray"], "import", *arguments)
        for arguments in ([file], [file, "--json"], [tmp_path / "absent"])
    )
    document = json.loads(as_json.stdout)
    assert yaml.safe_load(text.stdout) == document["spec"] == {"parallel": {"zero": 0}}
    (entry,) = document["not_carried"]
    assert entry["setting"] == "machine_rank"
    assert f"#   machine_rank: {entry['reason']}\n" in text.stdout
    assert (missing.returncode, missing.stdout) == (2, "")
    assert "absent cannot be read" in missing.stderr


REAL = {
    "axolotl-fft-8b.yaml": {"data.train": "tatsu-lab/alpaca", "train.global_batch_size": 8, "train.lr": 2e-5},
    "axolotl-instruct-lora-8b.yml": {
        "model.lora": {"rank": 32, "alpha": 16, "targets": "all-linear", "dropout": 0.05},
        "train.warmup_steps": "10%",
    },
    "axolotl-zero1.json": {"parallel": {"zero": 1}, "train": None},
    "axolotl-zero2.json": {"parallel": {"zero": 2, "offload": "cpu"}},
    "axolotl-zero3_bf16.json": {"parallel": {"zero": 3}, "train": {"precision": "bf16"}},
    "axolotl-zero3_bf16_cpuoffload_all.json": {"parallel": {"zero": 3, "offload": "cpu"}},
    "llamafactory-ds_z0_config.json": {"parallel": {"zero": 0}},
    "llamafactory-ds_z2_autotp_config.json": {"parallel": {"zero": 2, "tp": 2}},
    "llamafactory-ds_z3_offload_config.json": {"parallel": {"zero": 3, "offload": "cpu"}},
    "llamafactory-fsdp_config_multiple_nodes.yaml": {"parallel.zero": 3, "resources.devices": 16},
    "trl-context_parallel_2gpu.yaml": {"parallel.cp": 2, "parallel.recompute": "full"},
    "trl-deepspeed_zero3.yaml": {"parallel": {"zero": 3, "offload": "none"}},
    "trl-fsdp1.yaml": {"parallel.zero": 3},
    "trl-fsdp2.yaml": {"parallel.zero": 3, "train.precision": "bf16"},
    "trl-multi_gpu.yaml": {"parallel": {"zero": 0}, "resources.devices": 8},
}


@needs_shared
@pytest.mark.parametrize("name", REAL)
def test_real_configuration_is_understood_in_full(imported, name):
    spec, left, _ = imported((SHARED / "data/configs" / name).read_text())
    assert {key: field(spec, key) for key in REAL[name]} == REAL[name]
    assert left
    assert [setting for setting, reason in left.items() if "knows no counterpart" in reason] == []
