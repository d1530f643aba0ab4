"""Weights are read as transformers loads them, whatever their names and form in the files."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from everstep.service.runs.validation import validate
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import Layout
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.models.export import export_model
from everstep.workers.models.initial_weights import initial_weights
from everstep.workers.models.pretrained import Pretrained
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.pieces import Piece
from everstep.workers.state.reader import read_piece
from everstep.workers.state.sharding import weights_of
from everstep.workers.storage.output import Output
from tests.support.models import FAMILIES, MODERN, save_model
from tests.support.specs import TINY, start_run, tiny_spec

SIZES = TINY | {"num_hidden_layers": 2, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
GPT2 = {"model_type": "gpt2", "vocab_size": 331, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 40}
NEOX = {key: value for key, value in SIZES.items() if key != "num_key_value_heads"} | {"model_type": "gpt_neox"}
OLMOE = SIZES | {"model_type": "olmoe", "num_experts": 4, "num_experts_per_tok": 2}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def rewrite(folder, change):
    file = folder / "pretrained/model.safetensors"
    safetensors.torch.save_file(change(safetensors.torch.load_file(file)), file, {"format": "pt"})


def as_pickle(folder):
    file = folder / "pretrained/model.safetensors"
    torch.save(safetensors.torch.load_file(file), file.with_name("pytorch_model.bin"))
    file.unlink()


def as_in_memory(folder):
    AutoModelForCausalLM.from_pretrained(folder / "pretrained").save_pretrained(
        folder / "pretrained", save_original_format=False
    )


def without_prefix(folder):
    rewrite(folder, lambda tensors: {name.removeprefix("transformer."): value for name, value in tensors.items()})


def with_a_config_that_ties(folder):
    file = folder / "pretrained/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tie_word_embeddings": True}))


def exported_untrained(config, destination):
    """Through the reader, a checkpoint and the export."""

    class Source:
        def read(self, stored, part):
            values = np.empty(part.shape, np.float32)
            for found, own in initial_weights(config, [part], None):
                values[found.within(part)] = own
            return values

    parameters = config.model.architecture.parameters()
    pieces = [Piece.whole(found.name, found.shape) for found in parameters if found.is_trained]
    files = CheckpointFiles(Output(config.output), CheckpointId(1, 1))
    files.commit([files.write_index(0, [files.write_shard(0, pieces, Source())])])
    export_model(config, files.id, destination)
    return destination


def test_random_model_is_exported_under_the_names_that_transformers_saves(tmp_path):
    settings = TINY | FAMILIES["mixtral"]
    config = start_run(tiny_spec(tmp_path, model=save_model(tmp_path, settings) | {"init": "random"}))
    ours, theirs = (
        {name: value.shape for name, value in safetensors.torch.load_file(folder / "model.safetensors").items()}
        for folder in (exported_untrained(config, tmp_path / "model"), tmp_path / "pretrained")
    )
    assert ours == theirs
    assert max(part.count for part in config.model.stored_parts) == settings["num_local_experts"]


def quantised(folder, method, change):
    """Gives what the weights stand for."""
    expected = {}

    def quantise(tensors):
        for name, value in list(tensors.items()):
            stored, expected[name] = change(name, value) or ({name: value}, value)
            tensors = {key: kept for key, kept in tensors.items() if key != name} | stored
        return tensors

    rewrite(folder, quantise)
    file = folder / "pretrained/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": method}))
    return expected


def as_fp8(name, value):
    if not name.endswith("_proj.weight"):
        return None
    scales = torch.rand(-(-len(value) // 16), -(-value.shape[1] // 8)) + 0.5
    stored = (value * 300).to(torch.float8_e4m3fn)
    spread = scales.repeat_interleave(16, 0).repeat_interleave(8, 1)[: len(value), : value.shape[1]]
    return {name: stored, f"{name}_scale_inv": scales}, stored.float() * spread


def as_mxfp4(name, value):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    experts, inputs, outputs = value.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(118, 124, blocks.shape[:-1], dtype=torch.uint8)
    widened = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, widened


@pytest.mark.parametrize(
    ("settings", "method", "change"),
    [
        (OLMOE, {"quant_method": "fp8", "weight_block_size": [16, 8]}, as_fp8),
        (MODERN["gpt_oss"] | {"intermediate_size": 64}, {"quant_method": "mxfp4"}, as_mxfp4),
    ],
    ids=["fp8", "mxfp4"],
)
def test_quantised_weights_are_widened_whole_and_in_each_ranks_share(tmp_path, settings, method, change):
    model = save_model(tmp_path, settings)
    expected = quantised(tmp_path, method, change)
    config = start_run(tiny_spec(tmp_path, model=model))
    folder = exported_untrained(config, tmp_path / "model")
    torch.testing.assert_close(safetensors.torch.load_file(folder / "model.safetensors"), expected, rtol=0, atol=0)
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())
    files = [Pretrained.open(config.model)]
    for held in weights_of(config.model.architecture, Layout(dp=6, tp=2, ep=2), 7):
        whole = Piece.whole(held.piece.name, held.piece.global_shape)
        assert np.array_equal(read_piece(held.piece, files, ""), read_piece(whole, files, "")[held.piece.within(whole)])


def test_other_quantisation_is_refused(tmp_path):
    model = save_model(tmp_path, SIZES)
    quantised(tmp_path, {"quant_method": "gptq"}, lambda *_: None)
    with pytest.raises(InputError, match="of the method gptq, and only fp8 and mxfp4 can be widened"):
        validate(tiny_spec(tmp_path, model=model), ())


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        (GPT2, without_prefix),
        (NEOX | {"tie_word_embeddings": False}, as_pickle),
        (OLMOE, None),
        (TINY | FAMILIES["mixtral"], as_in_memory),
        (TINY | {"tie_word_embeddings": False}, with_a_config_that_ties),
    ],
    ids=["bare names", "pickled", "a tensor for each expert", "fused experts", "untied head"],
)
def test_model_comes_out_as_transformers_loads_it(tmp_path, settings, change):
    model = save_model(tmp_path, settings)
    if change:
        change(tmp_path)
    folder = exported_untrained(start_run(tiny_spec(tmp_path, model=model)), tmp_path / "model")
    ours, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    theirs = AutoModelForCausalLM.from_pretrained(model["from"])
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_vision_tower_is_not_trained_and_keeps_its_bits_and_dtype(tmp_path):
    text = SIZES | {"model_type": "gemma3_text", "head_dim": 8}
    vision = VISION | {"image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    AutoModelForImageTextToText.from_config(config).to(torch.bfloat16).save_pretrained(tmp_path / "pretrained")
    run = start_run(tiny_spec(tmp_path, model={"from": "pretrained", "init": "pretrained"}))
    assert not [found.name for found in run.model.architecture.parameters() if "vision" in found.name]
    before, after = (
        safetensors.torch.load_file(folder / "model.safetensors")
        for folder in (tmp_path / "pretrained", exported_untrained(run, tmp_path / "model"))
    )
    assert {name for name, value in after.items() if value.dtype == torch.bfloat16} == {
        name for name in before if "language_model" not in name
    }
    torch.testing.assert_close(after, before, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("settings", [SIZES, SIZES | {"model_type": "olmo2"}], ids=["llama", "olmo2"])
def test_override_changes_only_what_it_names(tmp_path, settings):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}
    model = save_model(tmp_path, settings | {"rope_parameters": rope}) | {"overrides": {"rope_theta": 70.0}}
    folder = exported_untrained(start_run(tiny_spec(tmp_path, model=model)), tmp_path / "model")
    assert AutoConfig.from_pretrained(folder).rope_parameters == rope | {"rope_theta": 70.0}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: {name: value for name, value in tensors.items() if "ln_f.bias" not in name}, "lack .*ln_f"),
        (lambda tensors: tensors | {"transformer.ln_f.bias": torch.zeros(3)}, r"have .*ln_f\.bias as \(3,\)"),
        (lambda tensors: {name: value.to(torch.int8) for name, value in tensors.items()}, "Quantised weights"),
    ],
)
def test_validate_refuses_weights_that_would_fail_at_the_first_step(tmp_path, change, words):
    model = save_model(tmp_path, GPT2)
    rewrite(tmp_path, change)
    with pytest.raises(InputError, match=words):
        validate(tiny_spec(tmp_path, model=model), ())


def test_override_of_a_window_is_not_outvoted_by_the_list_that_was_derived_from_it(tmp_path):
    model = save_model(tmp_path, TINY | FAMILIES["qwen2"]) | {"overrides": {"max_window_layers": 4}}
    assert validate(tiny_spec(tmp_path, model=model), ()).demand.shape.windowed_layers == (4,)
