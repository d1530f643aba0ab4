"""Weights are read as transformers loads them, whatever their names and form in the files."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from everstep.service.spec.validation import validate
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.snapshots import CheckpointId
from everstep.workers.models.export import export_model
from everstep.workers.models.first_weights import first_weights
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.pieces import Piece
from everstep.workers.storage.output import Output
from tests.support.models import FAMILIES, save_model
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
            for found, own in first_weights(config, [part]):
                values[found.within(part)] = own
            return values

    parameters = config.model.architecture.parameters()
    pieces = [Piece.whole(found.name, found.shape) for found in parameters if found.is_trained]
    files = CheckpointFiles(Output(config.output), CheckpointId(1, 1))
    files.commit([files.write_index(0, [files.write_shard(0, pieces, Source())])])
    export_model(config, files.id, destination)
    return destination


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
