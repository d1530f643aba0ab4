"""A family that no list knows gets each technique that it passes, and is refused each that it fails."""

import json

import pytest

from everstep.service.planner.choices import splits
from everstep.service.planner.workload import workload_of
from everstep.service.runs.validation import validate
from everstep.workers.contract.architecture import OWN_ATTENTION, Technique
from everstep.workers.contract.errors import InputError
from everstep.workers.models.asking import describe
from everstep.workers.models.build import build_from
from everstep.workers.models.structure import block_paths
from everstep.workers.probe import support
from everstep.workers.probe.shrink import WINDOW, one_of_each_kind, shrunken_settings
from tests.support.models import MODERN, save_model
from tests.support.specs import TINY, tiny_spec

pytestmark = pytest.mark.slow

CODE = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
    def __init__(self, config):
        super().__init__(config)
        first, last = self.model.layers[0], self.model.layers[-1]
        {change}
"""
SKIP_CONNECTION = (
    "kept = []; first.mlp.register_forward_hook(lambda _, __, made: kept.append(made)); "
    "last.mlp.register_forward_hook(lambda _, __, made: made + kept[-1])"
)


def own_model(folder, monkeypatch, change):
    monkeypatch.setenv("HF_MODULES_CACHE", str(folder / "modules"))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (folder / "config.json").write_text(json.dumps(TINY | {"model_type": "own", "auto_map": classes}))
    (folder / "own.py").write_text(CODE.format(change=change))
    return {"from": str(folder), "trust_remote_code": True}


def test_new_family_needs_no_file_and_loses_only_what_it_breaks(tmp_path, monkeypatch):
    demand = validate(tiny_spec(tmp_path, model=own_model(tmp_path, monkeypatch, SKIP_CONNECTION)), ()).demand
    found = demand.shape.support
    assert (found.attention, found.chunks_loss) == (OWN_ATTENTION, True)
    assert {refusal.technique for refusal in found.refusals} >= {Technique.PP, Technique.EP}
    assert all(map(demand.shape.allows, (Technique.ZERO3, Technique.TP, Technique.CP)))
    planned = list(splits(demand, workload_of(demand, on_gpus=False), lambda _: 8, with_cp=True))
    assert ({split.pp for split in planned}, {split.tp for split in planned}) == ({1}, {1, 2})


def test_model_whose_loss_follows_the_other_rows_is_refused(tmp_path, monkeypatch):
    change = "last.mlp.register_forward_hook(lambda _, __, made: made - made.mean(dim=0))"
    with pytest.raises(
        InputError, match="cannot be trained, since beside other rows or before padding its loss differs"
    ):
        validate(tiny_spec(tmp_path, model=own_model(tmp_path, monkeypatch, change)), ())


@pytest.mark.parametrize(
    ("family", "parallel", "words"),
    [
        ("qwen3_5_text", {"cp": 2}, "parallel.cp is 2, but .* its Qwen3_5GatedDeltaNet carries a state along the row"),
        ("gemma4_text", {"pp": 2}, "parallel.pp is 2, but .* its blocks share more than the hidden states"),
    ],
)
def test_technique_that_fails_the_probe_is_refused_with_the_reason(tmp_path, family, parallel, words):
    with pytest.raises(InputError, match=words):
        validate(tiny_spec(tmp_path, model=save_model(tmp_path, MODERN[family]), parallel=parallel), ())


def test_shrunken_copy_keeps_every_kind_of_layer_and_a_window_shorter_than_the_row():
    settings = shrunken_settings({"model_type": "gemma3_text", "num_hidden_layers": 14}, None)[0]
    model = build_from(settings, None)
    kept = [model.get_submodule(path).self_attn for path in one_of_each_kind(model, block_paths(model))]
    assert [(layer.layer_idx, layer.sliding_window) for layer in kept] == [
        (0, WINDOW),
        (1, WINDOW),
        (5, None),
        (13, WINDOW),
    ]


def test_model_of_which_no_shrunken_copy_runs_gets_no_seam():
    found = support.find_support([TINY | {"num_attention_heads": 5}], None)
    assert {refusal["technique"] for refusal in found["refusals"]} == set(Technique) - {Technique.ZERO3, Technique.FULL}
    assert not any(found[seam] for seam in ("attention", "packs", "chunks_loss"))


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "qwen3_5_text", "hidden_size": 5120, "num_attention_heads": 24, "linear_num_value_heads": 48},
        {"model_type": "nemotron_h", "hidden_size": 4480, "num_attention_heads": 40, "mamba_head_dim": 80},
    ],
    ids=["Qwen3.5-27B", "Nemotron-Nano-9B"],
)
def test_published_size_whose_heads_do_not_round_alike_gets_its_seams(settings):
    found = describe(settings | {"num_hidden_layers": 4}, {}, None, True).architecture
    assert (found.support.attention, found.allows(Technique.PP)) == (OWN_ATTENTION, True)


@pytest.mark.parametrize("fault", ["raise MemoryError", "os.kill(os.getpid(), 9)"])
def test_fault_of_the_machine_in_a_trial_is_no_refusal(tmp_path, monkeypatch, fault):
    hook = f"import os, torch.distributed as dist\nif dist.is_initialized() and dist.get_world_size() > 1: {fault}"
    change = f"last.mlp.register_forward_hook(lambda *_: exec({hook!r}))"
    with pytest.raises(InputError, match="its probe was cut short"):
        validate(tiny_spec(tmp_path, model=own_model(tmp_path, monkeypatch, change)), ())


def test_own_code_with_a_class_for_longrope_packs_as_if_each_sequence_were_alone(tmp_path, monkeypatch):
    change = (
        "plain = self.model.rotary_emb; self.model.rotary_emb = type('OwnLongRoPE', (torch.nn.Module,), "
        "{'forward': lambda _, x, position_ids: plain(x, position_ids / (1 + (position_ids.max() > 5)))})()"
    )
    shape = validate(tiny_spec(tmp_path, model=own_model(tmp_path, monkeypatch, change)), ()).demand.shape
    assert (shape.support.packs, shape.allows(Technique.CP)) == (True, True)
