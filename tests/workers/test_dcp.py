"""Runs come from torch.distributed.checkpoint folders, and go back to them."""

import dataclasses
import functools
import pickle
import pkgutil
import weakref

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from everstep.service.access.permits import check_reach
from everstep.service.domain.users import ForbiddenError, Roots, User
from everstep.service.runs.dcp import export_dcp
from everstep.service.runs.planning import for_a_plan
from everstep.service.runs.resolving import resolve
from everstep.service.runs.validation import validate
from everstep.service.spec.changes import with_change
from everstep.workers.contract.config import Names
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.layout import Layout
from everstep.workers.models import dcp_contents, dcp_export, dcp_folder, dcp_import
from everstep.workers.state.checkpoint_files import CheckpointFiles
from everstep.workers.state.checkpoints import list_checkpoints
from everstep.workers.state.pieces import MOMENTS, Piece
from everstep.workers.state.reader import read_piece
from everstep.workers.storage.output import Output
from everstep.workers.storage.paths import storage_path
from tests.support import fsdp_script, interleaved_llama
from tests.support.commands import without_modules
from tests.support.fsdp_script import new_model, new_optimizer, run_step
from tests.support.local_training import LocalJob, ending_at
from tests.support.models import MODERN
from tests.support.specs import TINY, merged, start_run, tiny_document, tiny_spec, write_spec
from tests.support.steering import course, pretend_checkpoint, recorded

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
FIELDS = {"train": {"steps": fsdp_script.STEPS}, "fork_from": {"output": "dcp", "format": "dcp"}}
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)
NORM, QUERY = "model.norm.weight", "model.layers.1.self_attn.q_proj.weight"


@pytest.fixture
def in_process(monkeypatch):
    """Saves the seconds in which each subprocess imports torch."""

    def call(function, *arguments, **_):
        return pkgutil.resolve_name(function)(*arguments)

    monkeypatch.setattr("everstep.service.runs.dcp.call", call)
    for module in (dcp_import, dcp_export):
        monkeypatch.setattr(module, "die_with_parent", lambda: None)


def from_dcp(folder, **changes):
    return tiny_spec(folder, **merged(FIELDS, changes))


def batches_of(folder):
    """Those of the same spec, run from step 1."""
    batches = resolve(tiny_spec(folder, train=FIELDS["train"]), ()).batches
    steps = map(batches.of_step, range(1, fsdp_script.STEPS + 1))
    return [(torch.from_numpy(batch.input_ids), torch.from_numpy(batch.labels)) for batch in steps]


def trained_until(step, config, warm_parent, layout):
    (first,) = list_checkpoints(Output(config.output))
    with LocalJob(ending_at(config, step), warm_parent) as job:
        return {record["step"]: record["loss"] for record in job.launch(layout, first).finish()}, job.save()


def stepped(settings=TINY, steps=2):
    model = new_model(settings)
    optimizer, ids = new_optimizer(model), torch.randint(256, (2, 8))
    for step in range(1, steps + 1):
        run_step(model, optimizer, step, ids, ids)
    return model, optimizer


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def assert_holds(config, step, state):
    (checkpoint,) = list_checkpoints(output := Output(config.output))
    files = CheckpointFiles(output, checkpoint)
    files.check()
    assert checkpoint.step == step
    for found in config.model.architecture.weights:
        whole, own = Piece.whole(found.name, found.shape), state["optimizer"]["state"].get(found.name, {})
        expected = {whole.of_moment(moment): own.get(moment, torch.zeros(found.shape)) for moment in MOMENTS}
        for piece, values in (expected | {whole: state["model"][found.name]}).items():
            assert np.array_equal(read_piece(piece, files.open(), ""), values.float().view(found.shape)), piece.name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "layout", "after"),
    [
        pytest.param(1, Layout(), 1, id="one rank", marks=pytest.mark.long),
        pytest.param(2, Layout(tp=2, pp=2), 2, id="FSDP2 to TP and PP"),
        pytest.param(3, Layout(dp=2, zero=3), 2, id="FSDP2 to ZeRO 3", marks=pytest.mark.long),
    ],
)
def test_fsdp2_script_and_everstep_take_turns_with_the_losses_of_the_unbroken_script(
    tmp_path, warm_parent, before, layout, after
):
    batches = batches_of(tmp_path)
    unbroken = fsdp_script.run(tmp_path, before, TINY, batches, save_at=10)
    middle, _ = trained_until(20, start_run(from_dcp(tmp_path)), warm_parent, layout)
    done = without_modules(["torch"], "export", tmp_path / "out", tmp_path / "back", "--format", "dcp")
    assert done.returncode == 0, done.stderr
    last = fsdp_script.run(tmp_path, after, TINY, batches, load=tmp_path / "back")
    assert ([*middle], [*last]) == ([*range(11, 21)], [*range(21, 31)])
    assert [*middle.values(), *last.values()] == pytest.approx([*unbroken.values()][10:], rel=0, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_fused", [False, True], ids=["wq, wk and wv", "wqkv"])
def test_torchtitans_llama_and_everstep_take_turns(tmp_path, warm_parent, in_process, is_fused):
    def titan_state(model, optimizer, step):
        weights, flat = get_state_dict(model, optimizer, options=FLAT)
        return weights | {"optimizer": flat, "train_state": {"step": step, "ntokens_seen": 0}}

    def train(model, optimizer, steps):
        return [run_step(model, optimizer, step, *batches[step - 1]).item() for step in steps]

    torch.manual_seed(0)
    batches, optimizer = batches_of(tmp_path), new_optimizer(model := interleaved_llama.Llama(is_fused))
    train(model, optimizer, range(1, 5))
    dcp.save(titan_state(model, optimizer, 4) | {"dataloader": {"dp_rank_0": b""}}, checkpoint_id=tmp_path / "dcp")
    unbroken = train(model, optimizer, range(5, 13))
    spec = from_dcp(tmp_path, model={"overrides": interleaved_llama.SETTINGS})
    (notice,) = validate(spec, ()).notes
    assert f"not used: {'freqs_cis, ' * is_fused}train_state.ntokens_seen, dataloader." in notice
    middle, checkpoint = trained_until(8, config := start_run(spec), warm_parent, Layout())

    export_dcp(config, checkpoint, storage_path(tmp_path / "back"), Names.TORCHTITAN)
    optimizer = new_optimizer(model := interleaved_llama.Llama())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, functools.partial(max, 1)).state_dict()
    dcp.load(state := titan_state(model, optimizer, 0) | {"lr_scheduler": schedule}, checkpoint_id=tmp_path / "back")
    assert (state.pop("train_state"), state.pop("lr_scheduler")["last_epoch"]) == ({"step": 8, "ntokens_seen": 2048}, 8)
    set_state_dict(model, optimizer, optim_state_dict=state.pop("optimizer"), model_state_dict=state, options=FLAT)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([fsdp_script.lr_at(9)] * 2)
    assert [*middle.values(), *train(model, optimizer, range(9, 13))] == pytest.approx(unbroken, rel=0, abs=1e-5)


def wrapped(model, optimizer):
    """As `state_dict` names a compiled model under DDP, whose blocks have activation checkpointing."""
    state = state_of(model, optimizer)
    model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    weights = {f"module._orig_mod.{name}": one for name, one in model.named_parameters(remove_duplicate=False)}
    return {"dcp": state | {"model": weights}}


NESTINGS = {
    "the tutorial's": lambda *both: {"dcp": {"app": dict(zip(("model", "optim"), get_state_dict(*both), strict=True))}},
    "flattened": lambda *both: {"dcp": dict(zip("ab", get_state_dict(*both, options=FLAT), strict=True))},
    "accelerate's": lambda *both: {
        "dcp/pytorch_model_fsdp_0": {"model": state_of(*both)["model"]},
        "dcp/optimizer_0": {"optimizer": state_of(*both)["optimizer"]},
    },
    "beside an average": lambda *both: {"dcp": {"ema": new_model(TINY, 1).state_dict()} | state_of(*both)},
    "wrapped": wrapped,
}


@pytest.mark.parametrize("nesting", NESTINGS)
def test_state_is_found_however_it_is_nested(tmp_path, in_process, nesting):
    expected = state_of(*(both := stepped()))
    for name, state in NESTINGS[nesting](*both).items():
        dcp.save(state, checkpoint_id=tmp_path / name)
    assert_holds(start_run(spec := from_dcp(tmp_path)), 2, expected)
    assert validate(spec, ()).resumes


@pytest.mark.parametrize(
    "family", ["qwen3_moe", *(pytest.param(one, marks=pytest.mark.long) for one in ("phi3", "deepseek_v3", "gpt_oss"))]
)
def test_state_passes_through_in_small_chunks_of_which_few_are_held(tmp_path, in_process, monkeypatch, family):
    def noting(read):
        def noted(*arguments):
            if isinstance(values := read(*arguments), torch.Tensor | np.ndarray):
                held.append(weakref.ref(values if isinstance(values, np.ndarray) else values.untyped_storage()))
                held[:] = [ref for ref in held if ref() is not None]
                most.append(
                    sum(len(one) if isinstance(one := ref(), torch.UntypedStorage) else one.nbytes for ref in held)
                )
            return values

        return noted

    def through(name):
        config = start_run(from_dcp(tmp_path, model=source, output=f"{name}-run", fork_from={"output": name}))
        assert_holds(config, 2, expected)
        return config, list_checkpoints(Output(config.output))[0]

    settings = MODERN[family] | ({} if "layer_types" in MODERN[family] else {"num_hidden_layers": 2})
    (model := stepped(settings))[0].config.save_pretrained(tmp_path / "config")
    source, expected, held, most = {"from": "config"}, state_of(*model), [], []
    dcp.save(expected, checkpoint_id=tmp_path / "dcp")
    first = through("dcp")
    monkeypatch.setattr(dcp_contents, "_COMPARED_ROWS", 8)
    for module, name, size in ((dcp_export, "TILE", 600), (dcp_export, "_FILE", 2000), (dcp_import, "TILE", 1500)):
        monkeypatch.setattr(module, f"{name}_VALUES", size)
    for owner, name in ((dcp_folder.Entry, "read"), (dcp_export._Planner, "lookup_object")):
        monkeypatch.setattr(owner, name, noting(getattr(owner, name)))
    export_dcp(*first, storage_path(tmp_path / "back"), Names.TRANSFORMERS)
    dcp.load(loaded := state_of(*stepped(settings, 1)), checkpoint_id=tmp_path / "back")
    torch.testing.assert_close(loaded["model"], expected["model"], rtol=0, atol=0)
    torch.testing.assert_close(loaded["optimizer"]["state"], expected["optimizer"]["state"], rtol=0, atol=0)
    through("back")
    assert 0 < max(most) < expected["model"]["lm_head.weight"].nbytes / 2


def test_chunks_that_are_cut_both_ways_are_each_read_once():
    chunks = [dcp.ChunkStorageMetadata((row, column), (2, 3)) for row in (4, 0, 2) for column in (0, 3)]
    tensor = dcp.TensorStorageMetadata(None, (6, 6), [*chunks, dcp.ChunkStorageMetadata((6, 0), (0, 6))])
    boxes = dcp_folder.Entry(None, dcp.Metadata({"a": tensor}), "a", None).boxes(12)
    expected = [((row, column), (rows, 3)) for column in (0, 3) for row, rows in ((0, 4), (4, 2))]
    assert [(box.offset, box.shape) for box in boxes] == expected


@pytest.mark.slow
def test_folders_may_lie_in_an_object_store(tmp_path, in_process, s3):
    dcp.save(expected := state_of(*stepped(TINY | (small := {"num_hidden_layers": 1}))), checkpoint_id=tmp_path / "dcp")
    config, there = start_run(from_dcp(tmp_path, model={"overrides": small})), storage_path(str(s3.new_folder()))
    export_dcp(config, list_checkpoints(Output(config.output))[0], there, Names.TRANSFORMERS)
    spec = from_dcp(tmp_path, model={"overrides": small}, output="again", fork_from={"output": str(there)})
    assert_holds(start_run(spec), 2, expected)


@pytest.mark.slow
@pytest.mark.parametrize("has_optimizer", [False, True])
def test_weights_alone_begin_at_step_one_with_a_notice(tmp_path, in_process, warm_parent, has_optimizer):
    model, optimizer = stepped()
    weights = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    dcp.save(
        weights | {"optimizer": state_of(model, optimizer)["optimizer"]} if has_optimizer else weights,
        checkpoint_id=tmp_path / "dcp",
    )
    spec = from_dcp(tmp_path, fork_from={"step": 0 if has_optimizer else None})
    assert "begins at step 1, with fresh optimizer state" in resolve(spec, ()).notices[0]
    assert_holds(config := start_run(spec), 0, {"model": weights, "optimizer": {"state": {}}})
    model.load_state_dict(weights)
    optimizer = new_optimizer(model)
    expected = [
        run_step(model, optimizer, step, *batch).item() for step, batch in enumerate(batches_of(tmp_path)[:3], 1)
    ]
    assert [*trained_until(3, config, warm_parent, Layout())[0].values()] == pytest.approx(expected, rel=0, abs=1e-5)


def test_run_has_the_course_of_its_spec_also_after_a_change_and_in_its_forks(tmp_path, in_process):
    dcp.save(state_of(*stepped(steps=5)), checkpoint_id=tmp_path / "dcp")
    fields = {
        "data": {"skip": [[2, 3]]},
        "train": {"steps": None, "tokens": 5000, "warmup_steps": "auto", "batch_ramp": {"start": 2, "steps": 8}},
        "changes": [{"at_step": 4, "set": {"train.lr": 0.1}}],
    }
    specs = [recorded(from_dcp(tmp_path, **fields)).spec, recorded(tiny_spec(tmp_path, output="plain", **fields)).spec]
    assert specs[0].fork_from.step == 5
    (tmp_path / "dcp/.metadata").unlink()
    own, plain = (recorded(with_change(spec, 9, {"train.global_batch_size": 5}, tmp_path)).spec for spec in specs)
    assert course(own, 6) == course(plain, 6) != []
    pretend_checkpoint(own, 12)
    parent = own.fork_from.model_copy(update={"output": own.output, "format": "everstep", "step": None})
    fork = recorded(own.model_copy(update={"output": str(tmp_path / "fork"), "fork_from": parent})).spec
    assert course(fork, 13) == course(plain, 13)


def test_conversion_that_was_cut_short_is_made_again(tmp_path, in_process, monkeypatch):
    dcp.save(expected := state_of(*stepped()), checkpoint_id=tmp_path / "dcp")
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointFiles, "commit", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            start_run(from_dcp(tmp_path))
    assert_holds(start_run(from_dcp(tmp_path)), 2, expected)
    assert len(list((tmp_path / "out/checkpoints").glob("*/*"))) == 3


def test_other_settings_of_adamw_and_another_count_of_steps_are_noticed(tmp_path, in_process):
    state = state_of(*stepped()) | {"step": 3}
    state["optimizer"]["param_groups"][1]["weight_decay"] = 0.1
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    step, betas, decay = validate(from_dcp(tmp_path, train={"betas": [0.9, 0.99]}), ()).notes
    assert "has step at 3, but AdamW has made 2 steps" in step
    assert betas == "The checkpoint's AdamW had betas [0.9, 0.95]. This run goes on with [0.9, 0.99]."
    assert "weight_decay 0.1 for model.layers.0.input_layernorm.weight" in decay


def adamw(state):
    return state["optimizer"]["state"]


def by_number(state):
    state["optimizer"]["state"] = dict(enumerate(adamw(state).values()))


def of_sgd(state):
    state["optimizer"]["state"] = {name: {"momentum_buffer": own["exp_avg"]} for name, own in adamw(state).items()}


REFUSED = {
    r"has model.model.layers.0.mlp.gate_proj.weight as \(67, 32\), but the model needs \(64, 32\)": {
        "model": {"overrides": {"intermediate_size": 64}}
    },
    "has model.model.layers.4.* which the model lacks": {"model": {"overrides": {"num_hidden_layers": 4}}},
    "no exp_avg for lm_head.weight": {"model": {"overrides": {"tie_word_embeddings": False}}},
    "fork_from.step is 7, but .* is of step 2": {"fork_from": {"step": 7}},
    "ends the run by step 2": {"train": {"steps": 2}},
    "model.lora is set": {"model": {"lora": {}}},
    "set fork_from.format to dcp": {"fork_from": {"format": "everstep"}},
    "has no .metadata": {"fork_from": {"output": "tiny"}},
    f"lacks {QUERY}. Correct": lambda state: state["model"].pop(QUERY),
    "must have transformers' names or torchtitan's": lambda state: state.update(model={"wte": torch.ones(1)}),
    f"no exp_avg_sq for {QUERY}": lambda state: adamw(state)[QUERY].pop("exp_avg_sq"),
    rf"{NORM}.exp_avg as \(3,\)": lambda state: adamw(state)[NORM].update(exp_avg=torch.ones(3)),
    f"{NORM}.step at 1, but": lambda state: adamw(state)[NORM].update(step=torch.tensor(1.0)),
    "but no step": lambda state: [own.pop("step") for own in adamw(state).values()],
    "max_exp_avg_sq, which is no state": lambda state: adamw(state)[NORM].update(max_exp_avg_sq=torch.ones(32)),
    "optimizer.state.0.exp_avg, which is not AdamW's under": by_number,
    "momentum_buffer, which is not AdamW's": of_sgd,
    "model.norm.bias, which the model lacks": lambda state: state["model"].update({"model.norm.bias": torch.ones(32)}),
    "the model ties them": lambda state: state["model"].update({"lm_head.weight": torch.ones(331, 32)}),
    f"{NORM} as torch.int8": lambda state: state["model"].update({NORM: torch.ones(32, dtype=torch.int8)}),
    "more than one model, under a., b.": lambda state: state.update(dict.fromkeys("ab", state.pop("model"))),
}


@pytest.mark.parametrize("words", REFUSED)
def test_checkpoint_that_does_not_fit_is_refused_at_validation(tmp_path, in_process, words):
    state, case = state_of(*stepped()), REFUSED[words]
    if callable(case):
        case(state)
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    with pytest.raises(InputError, match=words):
        validate(from_dcp(tmp_path, **({} if callable(case) else case)), ())


@pytest.mark.parametrize(
    ("name", "words"), [("__0_0.distcp", "__0_0.distcp is cut short"), (".metadata", "is not the metadata of")]
)
def test_file_that_is_cut_short_is_refused_at_validation(tmp_path, in_process, name, words):
    dcp.save(new_model(TINY).state_dict(), checkpoint_id=tmp_path / "dcp")
    (file := tmp_path / "dcp" / name).write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match=words):
        validate(from_dcp(tmp_path), ())


@dataclasses.dataclass
class Telltale:
    path: str

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.slow
def test_metadata_is_unpickled_only_when_the_spec_says_so_and_that_needs_the_right_to_run_code(tmp_path):
    (tmp_path / "dcp").mkdir()
    (tmp_path / "dcp/.metadata").write_bytes(pickle.dumps(Telltale(str(sign := tmp_path / "unpickled"))))
    roots = Roots(str(tmp_path / "users"), (str(tmp_path),))
    with pytest.raises(ForbiddenError, match=r"fork_from\.format: dcp.* ann may not run code"):
        check_reach(from_dcp(tmp_path), User("ann"), roots)
    check_reach(from_dcp(tmp_path), User("ann", may_run_code=True), roots)
    for read in (validate, resolve):
        with pytest.raises(InputError, match="If you trust it"):
            read(from_dcp(tmp_path, fork_from={"format": "everstep"}), ())
    assert (for_a_plan(tiny_document(tmp_path, **FIELDS))["fork_from"], sign.exists()) == (None, False)
    done = without_modules(["torch"], "validate", write_spec(tmp_path, **FIELDS))
    assert (done.returncode, "is not the metadata of" in done.stderr, sign.exists()) == (2, True, True), done.stderr


@pytest.mark.parametrize(
    ("model", "words"), [({"lora": {}}, "trains with LoRA"), ({"overrides": {"mlp_bias": True}}, "without biases")]
)
def test_export_that_could_not_be_gone_on_from_is_refused(tmp_path, model, words):
    with pytest.raises(InputError, match=words):
        export_dcp(start_run(tiny_spec(tmp_path, model=model)), None, storage_path(tmp_path / "dcp"), Names.TORCHTITAN)
