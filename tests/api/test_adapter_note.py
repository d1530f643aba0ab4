"""Users hear which adapters vLLM cannot load, before they train and as they export."""

import pytest

from everstep.service.runs.validation import validate
from tests.support.models import save_model
from tests.support.random_checkpoints import random_checkpoint
from tests.support.specs import TINY, start_run, tiny_spec


@pytest.mark.parametrize("in_full", [[], ["norm"]])
def test_adapter_with_whole_modules_is_said_not_to_load_in_vllm(tmp_path, everstep, in_full):
    spec = tiny_spec(tmp_path, model={"lora": {"rank": 2, "train_modules": in_full}})
    assert any("vLLM refuses" in note for note in validate(spec, ()).notes) == bool(in_full)
    random_checkpoint(start_run(spec), 1)
    exported = everstep("export", spec.output, tmp_path / "export")
    assert (exported.status, "Serve the merged model" in exported.err) == (0, bool(in_full))


def test_adapter_is_exported_alone_with_its_tokenizer_and_needs_no_base(tmp_path, everstep):
    spec = tiny_spec(tmp_path, model=save_model(tmp_path, TINY) | {"lora": {"rank": 2, "train_modules": ["norm"]}})
    random_checkpoint(start_run(spec), 1)
    assert everstep("export", spec.output, tmp_path / "whole").status == 0
    (tmp_path / "pretrained").rename(tmp_path / "away")
    exported = everstep("export", spec.output, tmp_path / "alone", "--adapter")
    assert (exported.status, "Serve the merged model" in exported.err) == (0, True)
    alone, within = (
        {one.name: one.read_bytes() for one in (tmp_path / name).iterdir()} for name in ("alone", "whole/adapter")
    )
    assert alone == within
    assert alone.keys() == {
        "adapter_config.json",
        "adapter_model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    assert "--dtype is given" in everstep("export", spec.output, tmp_path / "other", "--adapter", "--dtype", "bf16").err


def test_run_without_lora_has_no_adapter_to_export(tmp_path, everstep):
    random_checkpoint(start_run(spec := tiny_spec(tmp_path)), 1)
    refused = everstep("export", spec.output, tmp_path / "alone", "--adapter")
    assert (refused.status, "does not use model.lora" in refused.err, (tmp_path / "alone").exists()) == (2, True, False)
