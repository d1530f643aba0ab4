"""How a spec becomes a run's configuration, and which specs may resume that run."""

import dataclasses
import functools
import shutil

import pytest

from everstep.service.leader.next_controller import policy_of
from everstep.service.planner.hardware import cpu_node
from everstep.service.runs.course import rate_phase
from everstep.service.runs.resolving import resolve
from everstep.service.runs.validation import validate
from everstep.service.spec.loading import load_spec
from everstep.service.spec.schema import DataSpec, ModelSpec, TrainSpec
from everstep.workers.contract.config import NewRows
from everstep.workers.contract.errors import InputError
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.storage.json_lines import append_lines
from tests.support.specs import start_run, write_spec

# A field, a value other than the fixture's, and where in the configuration that value must arrive.
ARRIVALS = [
    ("model.overrides", "{num_hidden_layers: 2}", "model.architecture.layers", 2),
    ("model.freeze", "[embed_tokens, layers.0-1]", "model.architecture.leading_frozen_layers", 2),
    ("model.train_only", "[layers.4]", "model.architecture.leading_frozen_layers", 4),
    ("model.new_tokens", "[<new>]", "model.new_rows", NewRows(331, (256,))),
    ("data.train", "other.txt", "data.token_count", 6),
    ("data.seq_len", "7", "data.seq_len", 7),
    ("data.eval", "0.25", "data.held_out_rows", 25),
    ("data.pack", "false", "data.pack", False),
    ("data.separate_documents", "true", "data.separate_documents", True),
    ("data.too_long", "drop", "data.too_long", "drop"),
    ("data.skip", "[[7, 9], [1, 2], [5, 8]]", "data.skip", ((1, 2), (5, 9))),
    ("train.batch_ramp", "{start: 1, steps: 7}", "train.steps", 16),
    ("train.steps", "9", "train.steps", 9),
    ("train.epochs", "2.5", "data.row_limit", 250),
    ("train.global_batch_size", "3", "train.global_batch_size", 3),
    ("train.precision", "bf16", "train.precision", "bf16"),
    ("train.seed", "5", "train.seed", 5),
    ("train.lr", "0.5", "train.lr", 0.5),
    ("train.schedule", "wsd", "train.schedule", "wsd"),
    ("train.warmup_steps", "0", "train.warmup_steps", 0),
    ("train.decay_steps", "0", "train.decay_steps", 0),
    ("train.min_lr", "0", "train.min_lr", 0),
    ("train.betas", "[0.5, 0.6]", "train.betas", (0.5, 0.6)),
    ("train.eps", "1e-3", "train.eps", 1e-3),
    ("train.weight_decay", "0", "train.weight_decay", 0),
    ("train.clip_grad_norm", "0.3", "train.clip_grad_norm", 0.3),
    ("train.clip_grad_norm", "0", "train.clip_grad_norm", None),
    ("train.tokens", "1.024k", "train.steps", 4),
    ("train.z_loss", "1e-4", "train.z_loss", 1e-4),
    ("train.no_weight_decay", "[lm_head]", "train.no_weight_decay", ("lm_head",)),
    ("train.optimizer", "muon", "model.architecture.uses_muon", True),
    ("train.deterministic", "true", "train.deterministic", True),
]


@pytest.fixture
def project(tmp_path):
    """An epoch is 100 rows, in 13 steps."""
    folder = tmp_path / "project"
    write_spec(folder, output="out", model={"from": "tiny"}, data={"train": "a.txt"}, train={"steps": None})
    (folder / "a.txt").write_text("a" * 3200)
    (folder / "other.txt").write_text("other")
    return folder


def spec_in(project, *settings):
    return load_spec(project / "job.yaml", settings)


def run_for_four_steps(project, *settings):
    config = start_run(spec := spec_in(project, *settings))
    append_lines(project / spec.output / "steps.jsonl", [{"step": 4, "generation": 1}])
    return config


@pytest.mark.parametrize(("field", "typed", "place", "value"), ARRIVALS)
def test_field_reaches_the_configuration(project, field, typed, place, value):
    def found(*settings):
        return functools.reduce(getattr, place.split("."), resolve(spec_in(project, *settings), ()).config)

    assert found(f"{field}={typed}") == value != found()


def test_no_accepted_field_is_left_unchecked():
    sections = {"model": ModelSpec, "data": DataSpec, "train": TrainSpec}
    fields = {f"{name}.{field}" for name, section in sections.items() for field in section.model_fields}
    checked_below = {"model.source", "model.revision", "model.init", "model.tokenizer", "train.micro_batch_size"}
    checked_below |= {"data.format", "data.chat_template", "train.eval_every_steps"}  # in test_data_sources.py
    checked_below |= {"model.lora", "model.trust_remote_code", "model.tokenizer_revision"}  # with the models
    checked_below |= {"data.eval_tokens"}  # in test_mixtures.py
    checked_below |= {"data.chat_template_kwargs"}  # in test_chat_templates.py
    checked_below |= {"model.scaled_init", "train.wsd_decay", "train.router_z_loss"}  # in test_recipe.py
    checked_below |= {"train.samples", "train.objective", "train.beta", "train.teacher", "data.train_on"}
    checked_below |= {"train.early_stopping"}  # in test_best_step.py
    assert fields - {field for field, *_ in ARRIVALS} == checked_below


def test_model_folder_and_tokenizer_folder_reach_the_run(project):
    Tokenizer.of_bytes().save(project / "words")
    (project / "words/tokenizer_config.json").write_text('{"eos_token": "!"}')
    resolved = resolve(spec_in(project, "model.tokenizer=words"), ())
    assert (resolved.config.model.source.location, resolved.config.model.pretrained) == (f"{project}/tiny", False)
    assert any(ord("!") in resolved.batches.of_step(step).labels for step in range(1, 14))


def test_hub_model_is_pinned_to_a_commit_and_brings_its_tokenizer(project):
    hub_model = "model={from: HuggingFaceTB/SmolLM2-135M}"
    resolved = resolve(spec_in(project, hub_model, "train.lr=auto"), ())
    model, commit = resolved.config.model, resolved.config.model.source.revision
    assert (len(commit), model.pretrained, resolved.config.train.lr) == (40, True, 2e-5)
    assert (model.architecture.parameter_count(), resolved.tokenizer.vocab_size) == (134_515_008, 49152)
    assert resolve(spec_in(project, hub_model, f"model.revision={commit}"), ()).config.model == model


def test_pinned_layout_reaches_the_planner(project):
    settings = "train.micro_batch_size=2", "parallel={tp: 2, pp: 3}", "resources.devices={min: 6, max: 12}"
    demand = validate(spec_in(project, *settings), ()).demand
    assert (demand.micro_batch_size, demand.tp, demand.pp, demand.min_devices, demand.max_devices) == (2, 2, 3, 6, 12)


@pytest.mark.parametrize(
    ("setting", "steps", "row_limit"),
    [("train.epochs=null", 13, 100), ("train.epochs=0.07", 1, 7), ("train.steps=50", 50, None)],
)
def test_length_is_one_epoch_unless_given(project, setting, steps, row_limit):
    config = resolve(spec_in(project, setting), ()).config
    assert (config.train.steps, config.data.row_limit) == (steps, row_limit)


@pytest.mark.parametrize(
    ("given", "steps", "warmup", "decay"),
    [
        ({}, 1000, 50, 950),
        ({}, 1, 0, 1),
        ({}, 100_000, 2000, 98_000),
        ({"schedule": "wsd"}, 1000, 50, 200),
        ({"schedule": "wsd", "warmup_steps": 900}, 1000, 900, 100),
        ({"warmup_steps": 30}, 10, 30, 0),
    ],
)
def test_auto_schedule_follows_the_length(given, steps, warmup, decay):
    train = rate_phase(TrainSpec(**given), 1, steps, 6e-4)
    assert (train.warmup_steps, train.decay_steps) == (warmup, decay)
    assert (train.lr, train.min_lr) == pytest.approx((6e-4, 6e-5))


def nodes(*has_bf16):
    return [dataclasses.replace(cpu_node("a", "127.0.0.1", 1, 1 << 34), has_bf16=has) for has in has_bf16]


@pytest.mark.parametrize(("has_bf16", "precision"), [((), "fp32"), ((True, False), "fp32"), ((True, True), "bf16")])
def test_auto_precision_is_bf16_only_if_every_node_has_it(project, has_bf16, precision):
    assert resolve(spec_in(project), nodes(*has_bf16)).config.train.precision == precision


@pytest.mark.parametrize(
    "setting",
    [
        "parallel.pp=2",
        "resources.devices={min: 1}",
        "checkpoint.keep=1",
        "health.hang_timeout=5",
        "env.A=b",
        "train.micro_batch_size=1",
    ],
)
def test_spec_with_the_same_results_resumes_with_its_autos_as_first_settled(project, setting):
    first = run_for_four_steps(project)
    assert validate(spec_in(project, setting), ()).resumes
    assert resolve(spec_in(project, setting), nodes(True)).config == first


@pytest.mark.parametrize(
    ("field", "typed"),
    [("name", "other"), *(one[:2] for one in ARRIVALS if one[0] not in ("data.skip", "train.epochs"))],
)
def test_spec_with_other_results_is_refused_by_field(project, field, typed):
    run_for_four_steps(project)
    with pytest.raises(InputError, match=f"holds another run: its {field}.* choose another output"):
        validate(spec_in(project, f"{field}={typed}"), ())


def test_refusal_names_the_changes_entry_that_was_meant(project):
    run_for_four_steps(project)
    with pytest.raises(InputError, match=r"changes: \[\{at_step: 5, set: \{train.lr: 0.5\}\}\]"):
        validate(spec_in(project, "train.lr=0.5"), ())


def test_run_that_made_no_step_gives_way(project):
    start_run(spec_in(project))
    assert resolve(spec_in(project, "train.lr=0.5"), ()).config.train.lr == 0.5


def test_moved_project_resumes_with_its_new_paths(project):
    first = run_for_four_steps(project)
    moved = project.rename(project.with_name("moved"))
    config = resolve(spec_in(moved), ()).config
    assert (config.run_id, config.output) == (first.run_id, f"{moved}/out")
    assert (config.data.files[0].path, config.model.source.location) == (f"{moved}/a.txt", f"{moved}/tiny")


def test_other_model_folder_is_another_run(project):
    run_for_four_steps(project)
    shutil.copytree(project / "tiny", project / "copy/tiny")
    with pytest.raises(InputError, match=r"its model\.from"):
        validate(spec_in(project, "model=./copy/tiny"), ())


def test_data_that_changed_in_place_is_refused_by_file(project):
    run_for_four_steps(project)
    (project / "a.txt").write_text("b" * 3201)
    with pytest.raises(InputError, match=r"a\.txt has changed"):
        resolve(spec_in(project), ())


@pytest.mark.parametrize("output", [".", "runs/tiny"])
def test_run_inside_its_data_folder_does_not_train_on_its_own_files(project, output):
    settings = "data=**/*.*[tl]", f"output={output}"  # takes a.txt, and would take steps.jsonl
    first = run_for_four_steps(project, *settings)
    assert resolve(spec_in(project, *settings), ()).config == first


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("run.json", None, "holds steps.jsonl, but no run.json"),
        ("run.json", "{}", "not the record of an Everstep run"),
        ("steps.jsonl", "oops\n", "last line is not JSON"),
    ],
)
def test_damaged_output_is_refused_by_file(project, name, content, words):
    run_for_four_steps(project)
    (project / "out" / name).write_text(content) if content else (project / "out" / name).unlink()
    with pytest.raises(InputError, match=words):
        validate(spec_in(project), ())


def test_percentages_are_shares_of_the_runs_steps_and_a_longer_run_keeps_its_warm_up(project):
    shares = "train.warmup_steps=20%", "train.eval_every_steps=33.3%", "checkpoint.every_steps=50%", "data.eval=0.25"
    config = resolve(spec := spec_in(project, *shares), ()).config
    assert (config.train.steps, config.train.warmup_steps, config.train.eval_every_steps) == (10, 2, 4)
    assert policy_of(spec, config).checkpoint_every_steps == 5
    longer = spec_in(project, *shares, "changes=[{at_step: 2, set: {train.steps: 100}}]")
    assert resolve(longer, ()).config.train.rates[-1].warmup_steps == 2
    for wrong in ("0%", "101%", "0.1"):
        with pytest.raises(InputError, match="a percentage such as 10%"):
            spec_in(project, f"train.warmup_steps={wrong}")
