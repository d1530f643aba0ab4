"""What an export keeps of the model that the run began from, and the memory that weights take on their way."""

import copy
import dataclasses
import json
import tracemalloc

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GenerationConfig

from everstep.workers.contract.config import ModelSource, Precision
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import Layout
from everstep.workers.models import exported_tensors, trained_weights
from everstep.workers.models.describe import with_context
from everstep.workers.models.export import export_model
from everstep.workers.models.initial_weights import initial_weights
from everstep.workers.state.pieces import Piece
from tests.support.fsdp_script import new_model
from tests.support.local_training import LocalJob
from tests.support.models import MODERN, save_model
from tests.support.random_checkpoints import random_checkpoint
from tests.support.specs import TINY, start_run, tiny_spec

ONE_STEP = {"steps": 1, "warmup_steps": 0, "global_batch_size": 1}


def assert_rounded(found, exact, dtype, has_adapters=True):
    """To the nearest, or, where an adapter is merged, to either neighbour."""
    assert found.keys() == exact.keys()
    for name, values in exact.items():
        nearest = values.to(dtype)
        other = nearest.nextafter(torch.where(values > nearest, torch.inf, -torch.inf).to(dtype))
        may_differ = (values != nearest) & (has_adapters and "_proj" in name)
        assert found[name].dtype is dtype
        assert ((found[name] == nearest) | (may_differ & (found[name] == other))).all(), name


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def trained(config, warm_parent):
    with LocalJob(config, warm_parent) as job:
        job.launch(Layout()).finish()
        return job.save()


@pytest.mark.slow
@pytest.mark.parametrize(("own_stops", "stops"), [([7, 0], [7, 0]), ([7], 0)], ids=["same", "other tokenizer"])
def test_export_keeps_the_models_sampling_and_stop_tokens(tmp_path, warm_parent, own_stops, stops):
    model, own = save_model(tmp_path, TINY), tmp_path / "pretrained/generation_config.json"
    own.write_text(json.dumps({"eos_token_id": own_stops, "do_sample": True, "temperature": 0.6}))
    config = start_run(tiny_spec(tmp_path, model=model, train=ONE_STEP))
    own.unlink()
    export_model(config, trained(config, warm_parent), tmp_path / "model")
    kept = GenerationConfig.from_pretrained(tmp_path / "model")
    assert (kept.eos_token_id, kept.temperature) == (stops, 0.6)


@pytest.mark.slow
def test_neither_loading_a_part_nor_exporting_holds_the_whole_model(tmp_path, warm_parent):
    model = save_model(tmp_path, TINY | {"hidden_size": 128, "intermediate_size": 1024, "num_hidden_layers": 16})
    config = start_run(tiny_spec(tmp_path, model=model, train=ONE_STEP))
    checkpoint, model_bytes = trained(config, warm_parent), 4 * config.model.architecture.parameter_count()
    assert peak_bytes(lambda: export_model(config, checkpoint, tmp_path / "model")) < model_bytes / 4
    matrix = Piece.whole("model.layers.3.mlp.up_proj.weight", (1024, 128))
    assert peak_bytes(lambda: list(initial_weights(config, [matrix.narrow(0, range(256))], None))) < 4 * matrix.size


@pytest.mark.parametrize("lora", [None, {"rank": 2, "alpha": 6}], ids=["all weights", "LoRA"])
def test_average_is_the_mean_of_the_weights_in_the_dtype_asked_for(tmp_path, lora):
    def merged(name, weights):
        down, up = (weights.get(name.replace(".weight", f".lora_{side}.weight")) for side in "AB")
        own = torch.as_tensor(weights.get(name, base[name]))
        return own if down is None else own + 3 * torch.from_numpy(up) @ torch.from_numpy(down)

    config = start_run(tiny_spec(tmp_path, model=save_model(tmp_path, TINY) | {"lora": lora}))
    base = load_file(tmp_path / "pretrained/model.safetensors")
    (*earlier, last), steps = zip(*(random_checkpoint(config, step) for step in (10, 20, 30)), strict=True)
    mean = {name: torch.stack([merged(name, weights) for weights in steps]).mean(0) for name in base}
    export_model(config, last, tmp_path / "mean", averaged_with=earlier)
    torch.testing.assert_close(exact := load_file(tmp_path / "mean/model.safetensors"), mean)
    assert json.loads((tmp_path / "mean/everstep.json").read_text())["average"] == [10, 20, 30]
    assert not (tmp_path / "mean/adapter").exists()
    for precision, dtype in ((Precision.BF16, torch.bfloat16), (Precision.FP16, torch.float16)):
        export_model(config, last, folder := tmp_path / precision, precision, earlier)
        assert_rounded(load_file(folder / "model.safetensors"), exact, dtype, has_adapters=bool(lora))
        assert AutoModelForCausalLM.from_pretrained(folder).dtype is dtype


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_merged_lora_has_its_bases_dtype_unless_another_is_asked_for(tmp_path, dtype):
    model = save_model(tmp_path, TINY) | {"lora": {"rank": 2, "train_modules": ["norm"]}}
    AutoModelForCausalLM.from_pretrained(model["from"]).to(dtype).save_pretrained(tmp_path / "base")
    precision = "bf16" if dtype is torch.float32 else "fp32"
    config = start_run(tiny_spec(tmp_path, model=model | {"from": "base"}, train={"precision": precision}))
    checkpoint, _ = random_checkpoint(config, 1)
    export_model(config, checkpoint, tmp_path / "usual")
    export_model(config, checkpoint, tmp_path / "exact", Precision.FP32)
    assert_rounded(*(load_file(tmp_path / name / "model.safetensors") for name in ("usual", "exact")), dtype)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "usual").dtype is dtype


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1e-3), (torch.float16, 3e-4)])
def test_merged_lora_keeps_an_update_that_is_below_its_dtypes_step(tmp_path, dtype, scale):
    model = save_model(tmp_path, TINY | {"hidden_size": 256}) | {"lora": {"rank": 2}}
    AutoModelForCausalLM.from_pretrained(model["from"]).to(dtype).save_pretrained(tmp_path / "base")
    config = start_run(tiny_spec(tmp_path, model=model | {"from": "base"}))
    checkpoint, _ = random_checkpoint(config, 1, scale)
    for name, precision in (("usual", None), ("again", None), ("exact", Precision.FP32)):
        export_model(config, checkpoint, tmp_path / name, precision)
    base, usual, again, exact = (
        torch.cat(
            [one.double().flatten() for _, one in sorted(load_file(tmp_path / name / "model.safetensors").items())]
        )
        for name in ("base", "usual", "again", "exact")
    )

    def share_kept(weights):
        return ((weights - base) @ (exact - base) / (exact - base).square().sum()).item()

    assert share_kept(exact.to(dtype)) < 0.5
    assert share_kept(usual) == pytest.approx(1, abs=0.05)
    assert torch.equal(usual, again)


def test_memory_of_an_average_grows_neither_with_its_checkpoints_nor_with_a_tensor(tmp_path, monkeypatch):
    config = start_run(tiny_spec(tmp_path, model={"overrides": {"vocab_size": 1 << 16, "num_hidden_layers": 1}}))
    *earlier, last = (random_checkpoint(config, step)[0] for step in range(1, 6))
    for module in (trained_weights, exported_tensors):
        monkeypatch.setattr(module, "TILE_VALUES", 1 << 16)
    assert peak_bytes(lambda: export_model(config, last, tmp_path / "mean", None, earlier)) < 4 * 32 * (1 << 16) / 3


def test_weights_beyond_fp16_are_not_exported_as_infinite(tmp_path):
    config = start_run(tiny_spec(tmp_path))
    with pytest.raises(InputError, match="too large for fp16"):
        export_model(config, random_checkpoint(config, 1, scale=1e5)[0], tmp_path / "model", Precision.FP16)
    assert not (tmp_path / "model").exists()


def test_context_of_an_export_covers_the_longest_rows_that_any_ancestor_trained(tmp_path):
    lengths, fork = [], None
    for step, seq_len in enumerate((32, 100, 16, 48), 1):
        config = start_run(tiny_spec(tmp_path, output=f"run-{step}", data={"seq_len": seq_len}, fork_from=fork))
        export_model(config, random_checkpoint(config, step)[0], tmp_path / "model")
        lengths.append(json.loads((tmp_path / "model/config.json").read_text())["max_position_embeddings"])
        fork = {"output": config.output}
    assert lengths == [64, 100, 100, 100]


@pytest.mark.parametrize(("scaling", "length"), [(None, 100), ({"type": "yarn", "factor": 2.0}, 64)])
def test_export_runs_none_of_the_models_own_code(tmp_path, scaling, length):
    config = start_run(tiny_spec(tmp_path, data={"seq_len": 100}))
    settings = config.model.settings | {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    settings["rope_scaling"] = scaling
    (folder := tmp_path / "own").mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w')\nfrom transformers import LlamaConfig as Config"
    )
    shape = dataclasses.replace(config.model.architecture, code_files=("own.py",))
    model = dataclasses.replace(config.model, settings=settings, source=ModelSource(str(folder)), architecture=shape)
    config = dataclasses.replace(config, model=model)
    export_model(config, random_checkpoint(config, 1)[0], tmp_path / "model")
    assert not (tmp_path / "ran").exists()
    assert json.loads((tmp_path / "model/config.json").read_text())["max_position_embeddings"] == length


FACTORS = {"short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 4.0, 8.0]}
YARN = {"rope_type": "yarn", "factor": 4.0}
CONTEXTS = {
    "plain": ({}, 200),
    "linear": ({"rope_scaling": {"type": "linear", "factor": 2.0}}, 200),
    "yarn": ({"rope_scaling": YARN, "rope_theta": 500.0}, 200),
    "yarn without a factor": ({"rope_scaling": YARN | {"factor": None, "original_max_position_embeddings": 16}}, 200),
    "llama3": ({"rope_scaling": YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}}, 200),
    "longrope": (MODERN["phi3"] | {"rope_parameters": {"rope_type": "longrope"} | FACTORS}, 200),
    "dynamic": ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, 64),
    "by type of layer": (MODERN["gemma3_text"] | {"rope_scaling": YARN}, 200),
    "the family's own is longer": ({"max_position_embeddings": None}, 2048),
}


@pytest.mark.parametrize("case", CONTEXTS)
def test_longer_context_leaves_the_logits_as_they_were(case):
    changes, length = CONTEXTS[case]
    settings = {key: value for key, value in (TINY | {"initializer_range": 0.1} | changes).items() if value is not None}
    before, after = (new_model(copy.deepcopy(one)) for one in (settings, with_context(settings, 200)))
    assert after.config.max_position_embeddings == length
    for ids in (torch.arange(10)[None], torch.arange(150)[None]):
        assert torch.equal(before(ids).logits, after(ids).logits)
