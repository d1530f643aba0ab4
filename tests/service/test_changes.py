"""`changes` and `data.skip`: what they do to a run, whenever they are added."""

import contextlib
import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from everstep.service.runs.resolving import resolve
from everstep.service.runs.validation import validate
from everstep.service.spec.changes import with_change, with_skips
from everstep.service.spec.loading import load_spec
from everstep.workers.contract.errors import InputError
from everstep.workers.data.batches import batch_of_step
from everstep.workers.storage.output import Output
from tests.support.steering import assert_whole_epochs, course, mixture, pretend_step, recorded, steerable_spec

MIXTURES = st.dictionaries(st.sampled_from("abc"), st.integers(0, 3)).filter(lambda found: any(found.values()))
SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "train.lr": st.sampled_from([0.1, 0.2, "auto"]),
        "train.schedule": st.sampled_from(["wsd", "linear"]),
        "train.global_batch_size": st.integers(1, 7),
        "data.train": MIXTURES.map(lambda weights: mixture(**weights)),
    },
)
LENGTHS = st.sampled_from([{}, {"train.steps": 14}, {"train.steps": 25}, {"train.epochs": 1.5}, {"train.epochs": 3}])
ACTS = st.tuples(st.integers(1, 6), st.integers(1, 3), SETTINGS, LENGTHS, st.none() | st.integers(1, 4))
TRAINS = st.sampled_from([{}, {"steps": None, "warmup_steps": "auto"}, {"batch_ramp": {"start": 1, "steps": 9}}])


def change(step, **values):
    return {"at_step": step, "set": {f"train.{name}": value for name, value in values.items()}}


@settings(max_examples=15, deadline=None)
@given(TRAINS, st.lists(ACTS, min_size=2, max_size=4), st.booleans())
def test_run_that_was_steered_bit_by_bit_equals_a_new_run_of_its_spec(tmp_path_factory, train, acts, may_skip):
    folder, made = tmp_path_factory.mktemp("run"), 0
    now = recorded(steerable_spec(folder, train=train))
    for steps, ahead, values, length, skip in acts:
        before = course(now.spec)
        pretend_step(now.spec, made := min(made + steps, len(before)))
        if may_skip and skip:
            batch = batch_of_step(now.config.data, made) + skip
            now = recorded(with_skips(now.spec, [(batch, batch + 1)]))
            assert course(now.spec)[:made] == before[:made]
            before = course(now.spec)
        step = min(made + ahead, len(before) + 1)
        with contextlib.suppress(InputError):  # as it lies beyond the run's end
            now = recorded(with_change(now.spec, step, values | length or {"train.min_lr": 0}, folder))
        assert course(now.spec)[: step - 1] == before[: step - 1]
    anew = load_spec(folder / "out/spec.yaml", ["output=../anew"])
    fresh = recorded(anew)
    assert course(anew) == course(now.spec)
    assert (
        fresh.batches.of_step(len(course(anew))).labels.tolist()
        == now.batches.of_step(len(course(anew))).labels.tolist()
    )
    if not may_skip:
        assert_whole_epochs(course(anew))


def test_rate_is_that_of_a_spec_that_always_had_the_new_values_but_for_the_warm_up(tmp_path):
    def rates(output, changes=(), **train):
        spec = steerable_spec(tmp_path, output=output, train=train, changes=list(changes))
        return [rate for rate, _ in course(recorded(spec).spec)]

    changed = rates("changed", [change(30, lr=0.5, steps=80)], steps=40, warmup_steps="auto")
    assert changed == rates("old", steps=40, warmup_steps=2)[:29] + rates("new", steps=80, lr=0.5, warmup_steps=2)[29:]


def test_short_last_batch_stays_when_the_run_is_made_longer_and_no_row_is_lost(tmp_path):
    spec = recorded(steerable_spec(tmp_path, train={"steps": None})).spec
    pretend_step(spec, 6)
    recorded(with_change(spec, 7, {"train": {"epochs": 2}}, tmp_path))
    assert [len(batch) for _, batch in course(spec)] == [4, 4, 4, 4, 4, 3] * 2
    assert_whole_epochs(course(spec))


def test_source_is_known_by_its_content_and_goes_on_after_a_pause(tmp_path):
    alone = [row for _, batch in course(recorded(steerable_spec(tmp_path, output="alone")).spec) for row in batch]
    (tmp_path / "copy.jsonl").write_bytes((tmp_path / "a.jsonl").read_bytes())
    changes = [{"at_step": 3, "set": {"data": "b.jsonl"}}, {"at_step": 5, "set": {"data.train": mixture(c=1, copy=3)}}]
    steps = course(recorded(steerable_spec(tmp_path, changes=changes)).spec)
    assert [{row[0] for row in batch} for _, batch in steps[1:5]] == [{"a"}, {"b"}, {"b"}, {"a", "c"}]
    assert [row for _, batch in steps for row in batch if row[0] == "a"] == alone[: 8 + 16 * 3]


def test_later_entry_may_be_altered_or_dropped_and_an_earlier_one_after_a_rollback(tmp_path):
    plain = recorded(steerable_spec(tmp_path)).spec
    before = course(plain)
    pretend_step(plain, 4)
    for name in "bc":
        recorded(with_change(plain, 5, {"data.train": f"{name}.jsonl", "train.global_batch_size": 9}, tmp_path))
        assert [row[0] for row in course(plain)[4][1]] == [name] * 9
    pretend_step(plain, 8)
    with pytest.raises(InputError, match=r"lacks the entry for step 5.*out/spec\.yaml"):
        resolve(plain, ())
    assert recorded(plain, made=4).config.train.global_batch_size == 4
    assert course(plain) == before


def test_original_spec_resumes_with_the_skips_that_the_run_has_reached(tmp_path):
    spec = steerable_spec(tmp_path)
    recorded(with_skips(spec, [(2, 3), (7, 7), (12, 13)]))
    pretend_step(spec, 4)
    assert recorded(spec).config.data.skip == ((2, 3), (7, 7))
    stored = load_spec(tmp_path / "out/spec.yaml")
    assert (stored.data.skip, stored.train.precision) == ([(2, 3), (7, 7)], "fp32")
    assert validate(stored, ()).resumes
    with pytest.raises(InputError, match=r"data.skip has \[3, 9\].* nearest range that would work is \[7, 9\]"):
        validate(with_skips(spec, [(3, 9)]), ())


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (change(4, lr=0.1), "would alter step 4.* nearest at_step that would work is 5"),
        (change(9, seed=1), "at step 9: train.seed cannot be changed"),
        ({"at_step": 9, "set": {"data": {"seq_len": 4}}}, "data.seq_len cannot be changed"),
        (change(9, lr="fast"), "train.lr cannot be fast"),
        (change(9, min_lr=1), "at step 9: train.min_lr is 1, above"),
        (change(9, steps=9, epochs=2), "both set"),
        (change(0, lr=1), "changes.at_step cannot be 0"),
        (change(5, steps=4), "would end with step 4.* at least 5"),
        (change(7, lr=0.1), "would end with step 6.* at least 7, or train.epochs above 1,"),
        (change(8, epochs=3), "has ended by then.* would work is 6, or 7"),
        ({"at_step": 5, "set": {"data.train": "absent.txt"}}, "absent.txt, which does not exist"),
    ],
)
def test_bad_change_is_refused_with_what_would_work(tmp_path, entry, words):
    pretend_step(recorded(steerable_spec(tmp_path, train={"steps": None})).spec, 4)
    with pytest.raises(InputError, match=words):
        resolve(steerable_spec(tmp_path, train={"steps": None}, changes=[entry]), ())


def test_data_of_a_past_change_must_stay_what_it_was(tmp_path):
    spec = recorded(steerable_spec(tmp_path, changes=[{"at_step": 2, "set": {"data.train": "b.jsonl"}}])).spec
    pretend_step(spec, 4)
    (tmp_path / "b.jsonl").write_text('{"text": "other"}')
    with pytest.raises(InputError, match=r"b\.jsonl has changed"):
        resolve(spec, ())


def test_entries_are_merged_and_sorted_and_the_planner_gets_the_largest_batch(tmp_path):
    spec = steerable_spec(tmp_path, changes=[change(9, epochs=3, lr=0.1), change(12, global_batch_size=2)])
    spec = with_change(with_change(spec, 9, {"train.steps": 30}, tmp_path), 2, {"train.global_batch_size": 6}, tmp_path)
    assert spec.plain()["changes"][:2] == [change(2, global_batch_size=6), change(9, lr=0.1, steps=30)]
    assert validate(spec, ()).demand.global_batch_size == resolve(spec, ()).config.train.global_batch_size == 6


def test_run_of_an_earlier_format_can_be_changed(tmp_path):
    spec = steerable_spec(tmp_path, data={"pack": True})
    config = recorded(spec).config
    data = {name: dataclasses.asdict(config.data)[name] for name in ("files", "seq_len", "token_count", "row_limit")}
    stored = json.loads((tmp_path / "out/run.json").read_text()) | {"version": 2, "spec": spec.plain()}
    del stored["config"]["fork"], stored["config"]["revisions"], stored["config"]["train"]["rates"]
    del stored["config"]["transformers_version"]
    Output(spec.output).record.overwrite(json.dumps(stored | {"config": stored["config"] | {"data": data}}).encode())
    before = course(spec)
    pretend_step(spec, 4)
    recorded(with_change(spec, 21, {"train.steps": 22, "data.train": "b.jsonl"}, tmp_path))
    assert (course(spec)[:20], len(course(spec))) == (before, 22)
