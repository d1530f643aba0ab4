"""Users hear which adapters vLLM cannot load, before they train and as they export."""

import pytest

from everstep.service.runs.validation import validate
from tests.support.random_checkpoints import random_checkpoint
from tests.support.specs import start_run, tiny_spec


@pytest.mark.parametrize("in_full", [[], ["norm"]])
def test_adapter_with_whole_modules_is_said_not_to_load_in_vllm(tmp_path, everstep, in_full):
    spec = tiny_spec(tmp_path, model={"lora": {"rank": 2, "train_modules": in_full}})
    assert any("vLLM refuses" in note for note in validate(spec, ()).notes) == bool(in_full)
    random_checkpoint(start_run(spec), 1)
    exported = everstep("export", spec.output, tmp_path / "export")
    assert (exported.status, "Serve the merged model" in exported.err) == (0, bool(in_full))
