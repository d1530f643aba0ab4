"""What is held out stays held out, and an epoch repeats nothing, however the spec groups the documents."""

import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from everstep.service.runs.validation import validate
from everstep.service.spec.changes import with_change
from everstep.workers.contract.errors import InputError
from everstep.workers.data import spans
from everstep.workers.data.batches import UNTRAINED
from everstep.workers.data.token_cache import tokens_folder
from tests.support.data import TEMPLATE, chat, trained_text, write_lines
from tests.support.specs import tiny_spec
from tests.support.steering import pretend_checkpoint, pretend_step, recorded

EACH = 40


@pytest.fixture
def folder(tmp_path):
    for shard in "abc":
        records = [chat("q" * (n % 7 + 1), f"{shard}{n:02d}") for n in range(EACH)]
        write_lines(tmp_path / ("later" if shard == "c" else "set") / f"{shard}.jsonl", records)
    return tmp_path


def spec_of(folder, output="out", steps=40, **fields):
    data = {"train": "set", "chat_template": TEMPLATE, "pack": False} | fields.pop("data", {})
    return tiny_spec(folder, output=output, data=data, train={"steps": steps, "global_batch_size": 4}, **fields)


def answers(run, steps):
    return re.findall(r"[abc]\d\d", trained_text(*map(run.batches.of_step, steps)))


def held_out(run):
    return set(re.findall(r"[abc]\d\d", trained_text(run.batches.held_out(range(run.batches.held_out_rows)))))


def assert_no_repeat_within_an_epoch(trained, documents):
    own = [answer for answer in trained if answer in documents]
    assert Counter(own[: len(documents)]) == Counter(documents)


@pytest.mark.parametrize(
    "regrouped",
    [
        [{"path": "set/a.jsonl", "weight": 1}, {"path": "set/b.jsonl", "weight": 3}],
        ["set/a.jsonl"],
        ["set", "later"],
        "*/*.jsonl",
    ],
    ids=["weighted", "dropped", "added", "joined"],
)
@pytest.mark.parametrize("forks", [False, True])
def test_regrouping_keeps_what_is_held_out_and_finishes_the_epoch(folder, regrouped, forks):
    regrouped = regrouped.replace("*/", "[sl]*/") if isinstance(regrouped, str) else regrouped
    first = recorded(spec_of(folder, steps=80, data={"eval": 0.1}))
    pretend_step(first.spec, 8)
    pretend_checkpoint(first.spec, 8)
    if forks:
        data = {"eval": 0.1, "train": regrouped}
        later = recorded(spec_of(folder, "fork", steps=80, data=data, fork_from={"output": "out"}))
    else:
        later = recorded(with_change(first.spec, 9, {"data.train": regrouped}, folder))
        assert held_out(later) == held_out(first)
    trained = answers(first, range(1, 9)) + answers(later, range(9, 81))
    assert len(held_out(first)) == 8
    assert not (held_out(first) | held_out(later)) & set(trained)
    assert_no_repeat_within_an_epoch(trained, {f"a{n:02d}" for n in range(EACH)} - held_out(first) - held_out(later))


@pytest.mark.parametrize("data", [{"seq_len": 64, "pack": True}, {"eval": 0.3}], ids=str)
def test_fork_never_evaluates_on_what_its_parent_trained(folder, data):
    parent = recorded(spec_of(folder, data={"eval": 0.1}))
    pretend_checkpoint(parent.spec, 8)
    fork = recorded(spec_of(folder, "fork", data={"eval": 0.1} | data, fork_from={"output": "out"}))
    before, after = answers(parent, range(1, 9)), answers(fork, range(9, 41))
    assert held_out(parent) <= held_out(fork)
    assert len(held_out(fork)) == 2 * EACH * data.get("eval", 0.1)
    assert not held_out(fork) & {*before, *after}
    assert len(set((before + after)[:48])) == 48


def stopped(folder, step, output="out", **fields):
    run = recorded(spec_of(folder, output, steps=80, **fields))
    pretend_step(run.spec, step)
    pretend_checkpoint(run.spec, step)
    return run


def forked(folder, parent="out", **data):
    return recorded(spec_of(folder, "last", steps=80, data=data, fork_from={"output": parent}))


def test_same_folder_to_train_and_evaluate_runs_and_says_so(folder):
    spec = spec_of(folder, data={"eval": "set"})
    (note,), (notice,) = validate(spec, ()).notes, recorded(spec).notices
    assert re.match(r"Both data.train and data.eval have \S+/a.jsonl, \S+/b.jsonl\. ", note)
    assert notice.startswith("set is trained, and has 80 of the 80 documents of set in data.eval.")


def test_copies_of_a_held_out_files_documents_in_training_are_counted(folder):
    write_lines(folder / "held.jsonl", [chat("q", "a00"), chat("qq", "b01"), chat("q", "c00")])
    (notice,) = recorded(spec_of(folder, data={"eval": "held.jsonl"})).notices
    assert notice.startswith("set is trained, and has 2 of the 3 documents of held.jsonl in data.eval.")


@pytest.mark.parametrize("source", ["later", "later/*.jsonl"])
@pytest.mark.parametrize("action", [recorded, lambda spec: validate(spec, ())], ids=["run", "validate"])
def test_folder_or_glob_that_holds_only_a_held_out_file_is_refused(folder, source, action):
    first = stopped(folder, 8, data={"eval": "later/c.jsonl"})
    new = spec_of(folder, "new", data={"train": ["set", source], "eval": "later/c.jsonl"})
    for spec in (new, with_change(first.spec, 9, {"data.train": ["set", source]}, folder)):
        with pytest.raises(InputError, match=r"c\.jsonl is in data\.eval, but data\.train is .*takes it in too"):
            action(spec)


def test_change_that_names_a_held_out_file_outright_says_so_once(folder):
    first = stopped(folder, 8, data={"eval": "later/c.jsonl"})
    spec = with_change(first.spec, 9, {"data.train": ["set", "later/c.jsonl"]}, folder)
    (note,), (notice,) = validate(spec, ()).notes, recorded(spec).notices
    assert note.startswith(f"Both data.train and data.eval have {folder}/later/c.jsonl.")
    assert notice.startswith("c.jsonl is trained, and has 40 of the 40 documents of c.jsonl")
    assert (first.notices, recorded(spec).notices) == ((), ())


@pytest.mark.parametrize("is_added_later", [False, True])
def test_copies_of_a_held_out_document_are_held_out_and_other_copies_are_trained(folder, is_added_later):
    first = stopped(folder, 1, data={"eval": 0.1}) if is_added_later else None
    shutil.copy(folder / "set/a.jsonl", folder / "set/copy.jsonl")
    changed = first and with_change(first.spec, 2, {"data.train": "set/*.jsonl"}, folder)
    run = recorded(changed or spec_of(folder, data={"eval": 0.1}))
    held = held_out(run)
    epoch = Counter(f"{shard}{n:02d}" for shard in "aab" for n in range(EACH) if f"{shard}{n:02d}" not in held)
    assert any(answer.startswith("a") for answer in held)
    assert Counter(answers(run, range(1, 41))[: epoch.total()]) == epoch


def test_copies_of_a_long_text_lose_the_same_pieces(tmp_path):
    np.save(tmp_path / "t.npy", np.tile(np.arange(1000, 5000), (3, 1)))
    data, model = {"train": "t.npy", "eval": 0.1, "pack": False}, {"overrides": {"vocab_size": 5000}}
    batches = recorded(tiny_spec(tmp_path, model=model, data=data, train={"steps": 100})).batches
    held = set(batches.held_out(range(batches.held_out_rows)).labels.ravel()) - {UNTRAINED}
    assert 380 <= len(held) <= 400  # a piece's first token is no label
    assert not held & {label for step in range(1, 101) for label in batches.of_step(step).labels.ravel()}


@pytest.mark.parametrize("common", range(4))
def test_document_that_is_most_of_its_source_is_trained(folder, common):
    write_lines(folder / "same.jsonl", [chat("q", f"a{common:02d}")] * 98 + [chat("q", "b00"), chat("q", "b01")])
    run = recorded(spec_of(folder, data={"train": "same.jsonl", "eval": 0.1}))
    assert (held_out(run), set(answers(run, range(1, 41)))) == ({"b00", "b01"}, {f"a{common:02d}"})


def test_share_of_copies_of_one_document_is_refused(folder):
    write_lines(folder / "same.jsonl", [chat("q", "a00")] * 50)
    with pytest.raises(InputError, match="all 50 documents of a source are copies of one"):
        recorded(spec_of(folder, data={"train": "same.jsonl", "eval": 0.1}))


def test_fork_holds_out_no_copy_of_what_its_parent_trained(folder):
    shutil.copy(folder / "set/a.jsonl", folder / "set/copy.jsonl")
    parent, fork = stopped(folder, 10), forked(folder, eval=0.3)
    assert len(held_out(fork)) >= 18
    assert not held_out(fork) & set(answers(parent, range(1, 11)))


@pytest.mark.parametrize("between", ["later", "set", "set/a.jsonl"])
def test_fork_of_a_fork_never_evaluates_on_what_any_ancestor_trained(folder, between):
    first = stopped(folder, 8, data={"eval": 0.1})
    second = stopped(folder, 10, "second", data={"eval": 0.1, "train": between}, fork_from={"output": "out"})
    third = stopped(folder, 12, "third", data={"eval": 0.1, "train": "later"}, fork_from={"output": "second"})
    trained = {*answers(first, range(1, 9)), *answers(second, range(9, 11))}
    for gone in (first.spec.output, second.spec.output, tokens_folder() / "spans"):
        shutil.rmtree(gone)
    last = forked(folder, "third", eval=0.3)
    assert (len(held_out(last)), third.notices, last.notices) == (24, (), ())
    assert held_out(first) <= held_out(last)
    assert not held_out(last) & trained


@pytest.mark.parametrize("cause", ["not cached", "other tokens"])
@pytest.mark.parametrize("parent", ["out", "second"])
def test_fork_says_when_it_cannot_tell_what_was_trained(folder, cause, parent):
    first = stopped(folder, 8)
    if cause == "not cached":
        for note in tokens_folder().glob("run-*"):
            note.unlink()
    else:
        record = Path(first.spec.output, "run.json")
        record.write_text(record.read_text().replace(first.config.data.sources[0].digest, "0" * 32))
    if parent == "second":
        assert stopped(folder, 10, parent, data={"train": "later"}, fork_from={"output": "out"}).notices == ()
    (folder / "joined.jsonl").write_bytes(b"".join(file.read_bytes() for file in sorted(folder.glob("set/*"))))
    (notice,) = forked(folder, parent, train="joined.jsonl", eval=0.1).notices
    assert "may have been trained before the fork, in set, which could not be compared" in notice


def test_fork_that_swaps_the_files_to_train_and_to_evaluate_says_so(folder):
    parent = stopped(folder, 8, data={"eval": "later"})
    count = sum(answer.startswith("a") for answer in answers(parent, range(1, 9)))
    evaluates, trains = forked(folder, train="later", eval="set/a.jsonl").notices
    assert evaluates.startswith(f"a.jsonl is in data.eval, but {count} of its documents were trained before the fork.")
    assert trains == f"The fork trains on what its parent had in data.eval: {folder}/later/c.jsonl."


def members(found):
    return {place for start, stop in found.T for place in range(start, stop)}


SPANS = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 8))).map(
    lambda pairs: spans.union(np.array([(start, start + length) for start, length in pairs], np.int64).reshape(-1, 2).T)
)


@given(one=SPANS, other=SPANS, longest=st.integers(1, 5))
def test_spans_behave_as_sets(one, other, longest):
    assert members(spans.union(one, other)) == members(one) | members(other)
    assert members(spans.difference(one, other)) == members(one) - members(other)
    assert members(spans.intersection(one, other)) == members(one) & members(other)
    pieces = spans.divided(one, longest)
    assert members(pieces) == members(one)
    assert (pieces[1] - pieces[0] <= longest).all()
