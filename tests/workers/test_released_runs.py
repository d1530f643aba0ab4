"""Runs that the last release stopped open, export and resume."""

import json

import pytest
from transformers import AutoModelForCausalLM

from everstep.service.runs.validation import validate
from everstep.service.spec.loading import load_spec
from everstep.workers.contract.layout import Layout
from everstep.workers.models.export import export_model
from everstep.workers.records.run_record import require_record
from everstep.workers.state.checkpoints import list_checkpoints
from everstep.workers.storage.output import Output
from tests.support.data import TEMPLATE, chat, trained_text, write_lines
from tests.support.local_training import train
from tests.support.models import FAMILIES, save_model, short_chats
from tests.support.reference import assert_same_run, column
from tests.support.released import stop_with_release
from tests.support.specs import TINY, merged, write_spec
from tests.support.steering import recorded

pytestmark = pytest.mark.slow

STOP, STEPS = 3, 6
READ_ALIKE = ["text", "chats", "mixtral", "lora", "random lora", "gemma2", "random olmoe"]
GEMMA2 = TINY | {"model_type": "gemma2", "head_dim": 8, "sliding_window": 7, "pad_token_id": 0}


def fields_of(name, folder):
    match name:
        case "text":
            return {"data": {"eval": 0.001}}
        case "chats":
            return {"model": save_model(folder, TINY), "data": short_chats(folder) | {"eval": 0.1}}
        case "mixtral":
            return {"model": save_model(folder, TINY | FAMILIES["mixtral"])}
        case "lora":
            return {"model": save_model(folder, TINY) | {"lora": {"rank": 4}}}
        case "random lora":  # whose frozen weights are drawn again at each start
            return {"model": save_model(folder, TINY | FAMILIES["qwen3_moe"]) | {"init": "random", "lora": {"rank": 4}}}
        case "random olmoe":
            settings = TINY | {
                "model_type": "olmoe",
                "num_experts": 4,
                "num_experts_per_tok": 2,
                "intermediate_size": 68,
            }
            return {"model": save_model(folder, settings) | {"init": "random"}}
        case "gemma2":
            return {"model": save_model(folder, GEMMA2)}
        case "splits":
            for split, letter in (("train", "a"), ("test", "z")):
                write_lines(folder / f"set/{split}.jsonl", [{"text": f"{letter * 20}{n:03d}"} for n in range(100)])
            return {"data": {"train": "set"}}
    records = [chat("q", f"a{n}") | {"label": n % 2 == 0} for n in range(200)]
    return {"data": {"train": write_lines(folder / "kto.jsonl", records), "chat_template": TEMPLATE}}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each one's spec, and the steps that the release makes of it."""
    root = tmp_path_factory.mktemp("released")
    folders = [root / name for name in (*READ_ALIKE, "splits", "preferences")]
    for folder in folders:
        write_spec(folder, **merged({"train": {"steps": STEPS}}, fields_of(folder.name, folder)))
    pairs = zip(folders, stop_with_release(root / "site", folders, STOP), strict=True)
    return {folder.name: (load_spec(folder / "job.yaml"), steps) for folder, steps in pairs}


def assert_exports(spec, destination):
    output = Output(spec.output)
    export_model(require_record(output).config, list_checkpoints(output)[-1], destination)
    _, report = AutoModelForCausalLM.from_pretrained(destination, output_loading_info=True)
    assert not any(report.values())
    assert json.loads((destination / "everstep.json").read_text())["step"] == STOP


@pytest.mark.parametrize("name", READ_ALIKE)
def test_run_exports_and_goes_on_as_under_the_release(runs, tmp_path, warm_parent, name):
    spec, steps = runs[name]
    assert_exports(spec, tmp_path / "before")
    assert validate(spec, ()).resumes
    resolved = recorded(spec)
    assert resolved.notices == ()
    assert recorded(spec).config == resolved.config
    (checkpoint,) = list_checkpoints(Output(spec.output))
    assert_same_run(train(resolved.config, warm_parent, Layout(dp=2), checkpoint), steps[STOP:])
    assert_exports(spec, tmp_path / "after")


def test_run_that_trained_on_a_test_split_goes_on_without_it_at_the_same_share_of_its_epoch(runs, warm_parent):
    spec, _ = runs["splits"]
    resolved = recorded(spec)
    (notice,), (source,) = resolved.notices, resolved.config.data.sources
    assert "as 2,400 tokens, where that had 4,800. The run goes on with these from step 4" in notice
    assert STOP * 8 + source.shift_rows == STOP * 8 // 2
    assert "z" not in trained_text(*(resolved.batches.of_step(step) for step in range(STOP + 1, STEPS + 1)))
    (checkpoint,) = list_checkpoints(Output(spec.output))
    assert column(train(resolved.config, warm_parent, Layout(), checkpoint), "step") == [4, 5, 6]


def test_run_on_labelled_answers_goes_on_with_the_desirable_ones(runs, tmp_path):
    spec, _ = runs["preferences"]
    assert_exports(spec, tmp_path / "model")
    resolved = recorded(spec)
    assert resolved.config.train.objective == "next_token"
    assert resolved.config.data.sources[0].tally.empty > 0
    assert any("The run goes on with these from step 4" in notice for notice in resolved.notices)
