"""What `data` may name: mixtures, held-out data and templates, and what becomes of them when a run resumes."""

import json
from collections import Counter

import numpy as np
import pytest

from everstep.api.cli.batch_display import print_batches
from everstep.service.access.permits import check_reach
from everstep.service.domain.users import ForbiddenError, Role, Roots, User
from everstep.service.runs.course import auto_lr
from everstep.service.runs.resolving import eval_every_steps, resolve
from everstep.service.runs.validation import validate
from everstep.service.spec.loading import load_spec
from everstep.service.spec.schema import TrainSpec
from everstep.workers.contract.errors import InputError
from everstep.workers.data.batches import UNTRAINED, Batches, data_facts, describe_data
from everstep.workers.storage.json_lines import append_lines
from everstep.workers.storage.output import Output
from tests.support.data import TEMPLATE, all_batches, chat, resolved, sequences, trained_text, write_lines
from tests.support.specs import start_run, tiny_spec, write_spec


@pytest.fixture
def folder(tmp_path):
    """100 and 10 rows of text, and 40 chats that each fill half a row."""
    folder = tmp_path / "project"
    write_lines(folder / "chats.jsonl", [chat("q", "c" * 7)] * 40)
    for name, content in {"a.txt": "a" * 3200, "b.txt": "b" * 320, "t.jinja": TEMPLATE}.items():
        (folder / name).write_text(content)
    return folder


def weighted(**weights):
    return [{"path": name.replace("_", "."), "weight": weight} for name, weight in weights.items()]


def test_weights_are_shares_of_tokens_even_if_rows_hold_padding(folder):
    sources = weighted(a_txt=1, b_txt=0, chats_jsonl=3)
    run = resolved(folder, sources, {"steps": 70}, chat_template="t.jinja", pack=False)
    text = Counter(trained_text(*all_batches(run)))
    assert text["c"] / 7 * 16 / text["a"] == pytest.approx(3, rel=0.02)
    assert [source["epochs"] for source in data_facts(run.config)["sources"]] == pytest.approx([0.8, 0, 12])
    assert "0.8 epochs of 3,201 tokens in a.txt, 0 epochs of 321 tokens in b.txt, 12 epochs" in describe_data(
        run.config
    )


def test_epoch_of_a_plain_list_trains_everything_once_under_a_ramp(folder):
    run = resolved(
        folder, ["a.txt", "b.txt", "chats.jsonl"], {"batch_ramp": {"start": 2, "steps": 3}}, chat_template=TEMPLATE
    )
    assert Counter(trained_text(*all_batches(run))) == {"a": 3199, "b": 319, "c": 280, "\0": 42}
    assert [run.batches.size_of_step(step) for step in range(1, 6)] == [2, 4, 6, 8, 8]


DOCUMENTS = [f"{number}:" + "x" * (number % 50) + "." for number in range(200)]


def test_unpacked_documents_have_rows_of_their_own(folder):
    run = resolved(folder, write_lines(folder / "d.jsonl", [{"text": text} for text in DOCUMENTS]), pack=False)
    assert Counter(trained_text(*all_batches(run))) == Counter("".join(f"{text[1:]}\0" for text in DOCUMENTS))
    assert {len(origins) for step in range(1, 9) for origins in run.batches.origins(step)} == {1}


def test_origins_name_the_files_and_documents_of_each_row(folder):
    paths = [write_lines(folder / f"d/{at}.jsonl", [{"text": text} for text in DOCUMENTS[at::2]]) for at in (0, 1)]
    run = resolved(folder, "d", eval=0.2)
    for step, batch in enumerate(all_batches(run), 1):
        for (ids, labels), origins in zip(sequences(batch), run.batches.origins(step), strict=True):
            row = bytes([ids[0], *(label for label in labels if label != UNTRAINED)]).decode()
            named = [DOCUMENTS[paths.index(origin.path) :: 2][origin.document - 1] for origin in origins]
            assert row in "".join(f"{text}\0" for text in named)
            assert len(named) == row[:-1].count("\0") + 1


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("documents", [1, 100])
def test_held_out_share_is_never_trained_on_and_follows_no_seed(folder, pack, documents):
    np.save(folder / "t.npy", np.arange(3000).reshape(documents, -1))
    model = {"overrides": {"vocab_size": 3000}}
    data = {"train": "t.npy", "eval": 0.1, "pack": pack}
    run, other = (
        resolve(tiny_spec(folder, model=model, data=data, train={"steps": 40, "seed": n}), ()) for n in (0, 1)
    )
    held = run.batches.held_out(range(run.batches.held_out_rows))
    held_ids = {token for ids, labels in sequences(held) for token in labels} - {UNTRAINED}
    trained = {token for ids, labels in sequences(*all_batches(run)) for token in (*ids, *labels)} - {UNTRAINED}
    assert (len(held_ids), len(trained)) == pytest.approx((300, 2700), rel=0.1)
    assert not held_ids & trained
    assert documents == 1 or len({token // 30 for token in held_ids}) == 10
    assert np.array_equal(
        np.concatenate([other.batches.held_out(range(at, 99, 99)).labels for at in range(99)]), held.labels
    )


@pytest.mark.parametrize("train", ["parts", "parts/*.jsonl", ["a.txt", "parts"]])
def test_held_out_file_among_the_training_files_is_refused(folder, train):
    for name in ("first", "last"):
        write_lines(folder / f"parts/{name}.jsonl", [{"text": name * 30}])
    with pytest.raises(InputError, match=r"last\.jsonl is in data\.eval, but data\.train is .*parts"):
        validate(tiny_spec(folder, data={"train": train, "eval": "parts/last.jsonl"}), ())
    assert validate(tiny_spec(folder, data={"train": train, "eval": train}), ()).data_files >= 2


@pytest.mark.parametrize(("sources", "rows"), [(["a.txt", "b.txt"], [100, 10]), (weighted(a_txt=2, b_txt=1), [20, 10])])
def test_held_out_sources_keep_to_their_weights(folder, sources, rows):
    batches = Batches.of_run(start_run(tiny_spec(folder, data={"eval": sources})))
    firsts = batches.held_out(range(200)).input_ids[:, 0].tolist()
    assert (firsts, batches.held_out_rows) == ([ord("a")] * rows[0] + [ord("b")] * rows[1], sum(rows))


@pytest.mark.parametrize(
    ("given", "steps", "rows", "every"),
    [("auto", 200, 0, None), ("auto", 200, 32, 20), ("auto", 10**6, 32, 1000), ("auto", 200, 640, 60), (7, 200, 1, 7)],
)
def test_evaluation_comes_ten_times_a_run_unless_that_costs_much(given, steps, rows, every):
    assert eval_every_steps(TrainSpec(eval_every_steps=given), steps, rows) == every


def test_share_in_quotes_is_not_taken_for_a_path(folder):
    assert tiny_spec(folder, data={"eval": "0.01"}).data.eval == 0.01


@pytest.mark.parametrize(("objective", "lr"), [("next_token", 2e-4), ("dpo", 1e-5)])
def test_adapters_get_a_higher_rate(folder, objective, lr):
    assert auto_lr(tiny_spec(folder, model={"lora": {}}, train={"objective": objective})) == lr


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("data.eval=absent.txt", "data.eval is .*absent.txt, which does not exist"),
        ("data.eval=*.none", "data.eval is .*none, which does not exist"),
        ("data.eval=1", "data.eval cannot be 1. Make it a number above 0 and below 1 or text"),
        ("data=[{path: a.txt, weight: -1}]", "data.train.weight cannot be -1"),
        ("data=[{path: a.txt, wieght: 1}]", r"Did you mean data.train.weight\?"),
        ("data=[{weight: 1}]", "data.train.path is missing"),
        ("data=[{path: a.txt, weight: 1}, b.txt]", "data.train gives some sources a weight"),
        ("data=[{path: a.txt, weight: 0}]", "every source the weight 0"),
        ("data=[{path: a.txt, split: test}]", "gives a split for .*a.txt"),
        ("data.skip=[[3, 2]]", r"data.skip has \[3, 2\]"),
        ("data.skip=[3, 4]", "data.skip cannot be 3. Make it a list, with each entry a list of 2"),
        ("data.format=chat", "a.txt is plain text by its name"),
        ("data.format=tokens", "a.txt holds no tokens"),
        ("data.chat_template=chatml", "data.chat_template is .*chatml, which does not exist"),
        ("data.chat_template=a.txt", "a.txt is no Jinja template"),
        ("data.chat_template={% for %}", "the chat template fails: in line 1"),
        ("train.eval_every_steps=5", "train.eval_every_steps is set, but there is no data.eval"),
        ("train.batch_ramp={start: 9, steps: 2}", "train.batch_ramp.start is 9, more than"),
    ],
)
def test_bad_setting_is_refused_by_its_field(folder, setting, words):
    with pytest.raises(InputError, match=words):
        validate(load_spec(write_spec(folder, data={"train": "a.txt"}), [setting]), ())


def begun(folder):
    data = {"train": weighted(a_txt=1, chats_jsonl=1), "eval": "b.txt", "chat_template": "t.jinja"}
    config = start_run(load_spec(write_spec(folder, output="out", model={"from": "tiny"}, data=data)))
    append_lines(Output(config.output).steps, [{"step": 1, "generation": 1}])
    return config


@pytest.mark.parametrize(
    ("name", "field"), [("chats.jsonl", "data.train"), ("b.txt", "data.eval"), ("t.jinja", "data.chat_template")]
)
def test_file_that_changed_under_a_run_is_refused_by_name(folder, name, field):
    begun(folder)
    (folder / name).write_text((folder / name).read_text() + " ")
    with pytest.raises(InputError, match=f"^{field} is not what the run .* {folder / name} .*has changed"):
        resolve(load_spec(folder / "job.yaml"), ())


def test_moved_mixture_resumes_on_a_new_node_and_other_weights_do_not(folder, monkeypatch):
    before = Batches.of_run(begun(folder)).of_step(3)
    moved = folder.rename(folder.with_name("moved"))
    monkeypatch.setenv("EVERSTEP_CACHE", str(moved / "cache"))
    assert np.array_equal(resolve(load_spec(moved / "job.yaml"), ()).batches.of_step(3).labels, before.labels)
    with pytest.raises(InputError, match=r"holds another run: its data\.train"):
        validate(load_spec(moved / "job.yaml", [f"data={json.dumps(weighted(a_txt=1, chats_jsonl=2))}"]), ())


@pytest.mark.parametrize("name", ["closed.txt", "project/link"])
@pytest.mark.parametrize("field", ["train", "eval", "chat_template"])
def test_every_source_and_the_template_must_be_within_the_roots(folder, field, name):
    (folder.parent / "closed.txt").write_text("closed")
    (folder / "link").mkdir()
    (folder / "link/a.txt").symlink_to(folder.parent / "closed.txt")
    path, user = str(folder.parent / name), User("ann", Role.USER)
    roots = Roots(str(folder / "users"), writable=(str(folder),))
    check_reach(tiny_spec(folder, data={"train": ["a.txt"], "eval": "b.txt", "chat_template": "t.jinja"}), user, roots)
    value = f"{path}{'/a.txt' * ('link' in name)}" if field == "chat_template" else ["a.txt", {"path": path}]
    with pytest.raises(ForbiddenError, match="outside the roots"):
        check_reach(tiny_spec(folder, data={field: value}), user, roots)


def test_shown_row_has_each_chat_on_its_own_with_its_answer_marked(folder, capsys):
    print_batches(resolved(folder, "chats.jsonl", chat_template=TEMPLATE), range(1, 2), as_json=False)
    shown = capsys.readouterr().out
    assert shown.count("\n<u>q<|endoftext|><a>⟦ccccccc<|endoftext|>⟧") == 16
    assert shown.count(f"--- from {folder}/chats.jsonl #") == 8


@pytest.mark.parametrize("share", [None, 0.2])
def test_separate_documents_restart_their_positions_and_keep_their_labels(folder, share):
    source = write_lines(folder / "d.jsonl", [{"text": text} for text in DOCUMENTS])
    joined, apart = (all_batches(resolved(folder, source, eval=share, separate_documents=on)) for on in (False, True))
    assert trained_text(*joined) == trained_text(*apart)
    assert not any(batch.has_restarts for batch in joined)
    for batch in apart:
        expected = np.where(batch.input_ids == 0, 0, batch.position_ids + 1)[:, :-1]
        assert (batch.position_ids[:, 1:] == expected)[batch.labels[:, :-1] != UNTRAINED].all()
