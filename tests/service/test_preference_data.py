"""Preferences in the shapes of TRL and LLaMA-Factory, mapped columns, and the turns that are trained."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from everstep.service.runs.resolving import record_run, resolve
from everstep.service.runs.validation import validate
from everstep.workers.contract.errors import InputError
from everstep.workers.data.answers import mismatched
from everstep.workers.data.summary import describe_data
from tests.support.data import all_batches, chat, resolved, sequences, trained_text, write_lines
from tests.support.preferences import TEMPLATE
from tests.support.specs import tiny_spec

USER, GOOD, BAD = ({"role": role, "content": text} for role, text in [("user", "q"), *[("assistant", t) for t in "gb"]])
SYSTEM = {"role": "system", "content": "s"}
PAIR = {"prompt": "q", "chosen": "g", "rejected": "b"}
PAIRS = {
    "TRL": {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
    "TRL, implicit prompt": {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
    "strings": PAIR,
    "UltraFeedback": {"prompt": "q", "chosen": [USER, GOOD], "rejected": [USER, BAD], "messages": [USER, GOOD]},
    "Alpaca": {"instruction": "q", "input": "", "chosen": "g", "rejected": "b"},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "q"}],
        "chosen": {"from": "gpt", "value": "g"},
        "rejected": {"from": "gpt", "value": "b"},
    },
    "one message a side": {"prompt": [USER], "chosen": GOOD, "rejected": BAD},
    "other spelling": {"Prompt": "q", "Chosen Response": "g", "rejectedResponse": "b"},
}
UNPAIRED = {
    "TRL": [{"prompt": [USER], "completion": [one], "label": one is GOOD} for one in (GOOD, BAD)],
    "strings": [{"prompt": "q", "completion": text, "label": label} for text, label in (("g", 1), ("b", 0))],
    "Alpaca": [{"instruction": "q", "output": text, "kto_tag": text == "g"} for text in "gb"],
    "ShareGPT": [{"messages": [USER, one], "label": one is GOOD} for one in (GOOD, BAD)],
    "pairs": [PAIR],
}


def save(path, records):
    if path.suffix == ".jsonl":
        return write_lines(path, records)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
        return str(path)
    with open(path, "w", encoding="utf-8-sig", newline="") as file:
        cells = ([one if isinstance(one, str) else json.dumps(one) for one in row.values()] for row in records)
        csv.writer(file, delimiter=";").writerows([records[0], *cells])
    return str(path)


def run_on(folder, records, name="a.jsonl", train=None, source=None, **data):
    given = {"path": save(folder / name, records)} | (source or {})
    return resolved(folder, given, train, **{"chat_template": TEMPLATE} | data)


def texts(batch):
    """Of each sequence: the prompt, and what is trained. The end token is a NUL."""
    split = ((ids, bytes(label for label in labels if label >= 0), labels) for ids, labels in sequences(batch))
    return [
        (bytes(ids[: next(at for at, label in enumerate(labels) if label >= 0) + 1]).decode(), answer.decode())
        for ids, answer, labels in split
    ]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("shape", PAIRS)
def test_each_shape_of_a_pair_gives_the_same_row(tmp_path, shape, suffix):
    run = run_on(tmp_path, [PAIRS[shape]], f"a.{suffix}")
    assert (run.config.train.objective, run.spec.train.objective) == ("dpo", "dpo")
    assert texts(run.batches.of_step(1)) == [("u:q\0|a:", "g\0|"), ("u:q\0|a:", "b\0|")]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("shape", UNPAIRED)
def test_each_shape_of_labelled_answers_gives_the_same_rows(tmp_path, shape, suffix):
    run = run_on(tmp_path, UNPAIRED[shape], f"a.{suffix}", {"objective": "kto" if shape == "pairs" else "auto"})
    batch = run.batches.of_step(1)
    assert run.config.train.objective == "kto"
    found = sorted(zip(texts(batch), batch.is_desirable, strict=True))
    assert found == [(("u:q\0|a:", "b\0|"), False), (("u:q\0|a:", "g\0|"), True)]


@pytest.mark.parametrize(
    ("record", "data"),
    [
        ({"chosen": "It is blue", "rejected": "It is green"}, {}),
        ({"prompt": "It is", "chosen": " blue", "rejected": " green"}, {"format": "text"}),
    ],
)
def test_plain_strings_need_no_template(tmp_path, record, data):
    run = run_on(tmp_path, [record], chat_template=None, **data)
    assert texts(run.batches.of_step(1)) == [("It is", " blue\0"), ("It is", " green\0")]


@pytest.mark.parametrize(("prompt", "before"), [([USER], ""), ([SYSTEM], "s:s\0|"), ([SYSTEM, USER], "s:s\0|")])
def test_prompt_goes_before_whole_conversations_unless_they_repeat_it(tmp_path, prompt, before):
    run = run_on(tmp_path, [PAIRS["TRL, implicit prompt"] | {"prompt": prompt}])
    assert texts(run.batches.of_step(1)) == [(f"{before}u:q\0|a:", f"{text}\0|") for text in "gb"]


def test_only_the_answer_counts_after_earlier_turns(tmp_path):
    pair = chat("1", "2", "q") | {"chosen": "g", "rejected": "b"}
    assert trained_text(*all_batches(run_on(tmp_path, [pair]))) == "g\0|b\0|"
    assert trained_text(*all_batches(run_on(tmp_path, [chat("1", "2", "q", "g") | {"label": True}]))) == "g\0|"


@pytest.mark.parametrize("records", [[PAIR], [PAIR | {"rejected": ""}], UNPAIRED["ShareGPT"]])
def test_next_token_trains_only_the_good_answers(tmp_path, records):
    run = run_on(tmp_path, records, train={"objective": "next_token", "lr": "auto"})
    assert trained_text(*all_batches(run)) == "g\0"
    assert run.config.train.lr == 6e-4


def test_batch_counts_pairs_and_a_long_one_can_be_dropped(tmp_path):
    records = [PAIR | {"prompt": str(number)} for number in range(20)] + [PAIR | {"rejected": "b" * 30}]
    run = run_on(tmp_path, records, train={"lr": "auto"}, too_long="drop")
    assert [len(batch) for batch in all_batches(run)] == [8, 8, 4]
    assert describe_data(run.config) == "3 steps of DPO on 8 pairs, 1 epochs of 20 pairs (1 dropped as too long)"
    assert run.config.train.lr == 1e-6


def test_each_prompt_gets_the_answer_before_it_as_far_as_it_fits(tmp_path):
    records = [{"prompt": p, "completion": c, "label": True} for p, c in (("12345678", "a"), ("1", "bcdefghi"))]
    batch = run_on(tmp_path, records, seq_len=17).batches.of_step(1)
    assert sorted(texts(mismatched(batch, batch[1:]))) == [("u:1\0|a:", "a\0|"), ("u:12345678\0|a:", "bcd")]


@pytest.mark.parametrize(
    ("records", "changes", "message"),
    [
        ([PAIR, PAIR | {"rejected": " "}], {}, "line 2 has no answer of the assistant at the end of its `rejected`"),
        ([PAIR, PAIR | {"chosen": None}], {}, "line 2 has no answer of the assistant at the end of its `chosen`"),
        ([{"chosen": [USER, GOOD], "rejected": [USER]}], {}, "at the end of its `rejected`"),
        ([PAIR, chat("q", "a")], {}, "line 2 has no answer"),
        (
            [PAIR, PAIR | {"chosen": "g" * 30}],
            {},
            "line 2 has an answer that would be cut off: with its prompt it has 39",
        ),
        ([{"question": "q", "chosen": "g", "rejected": "b"}], {}, "Give the source columns: {prompt: question}"),
        ([PAIRS["UltraFeedback"] | {"prompt": "other"}], {}, "and a `prompt` that they lack"),
        ([{"chosen": "g", "rejected": "b"}], {}, "do not begin alike"),
        ([PAIR, {"prompt": "", "chosen": "It is 6", "rejected": "It is 7"}], {}, "line 2 has an empty `prompt`"),
        ([PAIR | {"chosen": [USER, GOOD]}], {}, "a whole conversation on one side, and only an answer on the other"),
        ([*UNPAIRED["TRL"], chat("q", "a")], {}, "line 3 has no `label` of true or false"),
        ([chat("q", "a") | {"label": None}, *UNPAIRED["TRL"]], {}, "line 1 has no `label` of true or false"),
        ([chat("q", "") | {"label": True}], {}, "at the end of its `completion`"),
        (UNPAIRED["TRL"], {"objective": "dpo"}, "holds answers with a label, but the objective is dpo"),
        ([chat("q", "a")], {"objective": "kto"}, "holds chats, but the objective is kto"),
        ([chat("q", "a")], {"beta": 0.2}, "train.beta is set, but the objective is next_token"),
        ([PAIR], {"z_loss": 0.1}, "train.z_loss is a mean over tokens, and does not go with dpo"),
        (UNPAIRED["TRL"], {"global_batch_size": 1}, "KTO pairs each prompt with another example's answer"),
    ],
)
@pytest.mark.parametrize("check", [validate, resolve])
def test_bad_input_is_refused_with_its_cause(tmp_path, records, changes, message, check):
    data = {"train": write_lines(tmp_path / "a.jsonl", records), "chat_template": TEMPLATE}
    with pytest.raises(InputError, match=message):
        check(tiny_spec(tmp_path, data=data, train=changes), ())


def test_long_pair_beyond_the_sample_is_refused_before_training(tmp_path):
    with pytest.raises(InputError, match="line 301 has an answer that would be cut off"):
        run_on(tmp_path, [PAIR] * 300 + [PAIR | {"chosen": "g" * 30}])


def test_mixture_of_preferences_and_chats_needs_an_objective(tmp_path):
    sources = [write_lines(tmp_path / "a.jsonl", [PAIR]), write_lines(tmp_path / "b.jsonl", [chat("q", "a")])]
    with pytest.raises(InputError, match=r"a\.jsonl holds pairs .*, and .*b\.jsonl holds chats"):
        resolved(tmp_path, sources, chat_template=TEMPLATE)
    run = resolved(tmp_path, sources, {"objective": "next_token"}, chat_template=TEMPLATE)
    assert sorted(trained_text(*all_batches(run))) == sorted("g\0a\0")


def test_run_keeps_the_objective_of_its_first_start(tmp_path):
    data = {"train": write_lines(tmp_path / "a.jsonl", [chat("q", "a")]), "chat_template": TEMPLATE}
    (tmp_path / "out").mkdir()
    record_run(spec := tiny_spec(tmp_path, data=data), resolve(spec, ()))
    changes = [{"at_step": 3, "set": {"data.train": write_lines(tmp_path / "b.jsonl", [PAIR])}}]
    run = resolve(tiny_spec(tmp_path, data=data, changes=changes), (), made=2)
    assert (run.resumes, run.config.train.objective) == (True, "next_token")
    assert trained_text(run.batches.of_step(3)) == "g\0" * 8
    for notices in (run.notices, validate(tiny_spec(tmp_path, data=data, changes=changes), (), made=2).notes):
        assert sum("only the chosen or desirable answers are trained" in notice for notice in notices) == 1


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_label_beside_mapped_columns_is_a_class_or_a_verdict_as_the_source_says(tmp_path, suffix):
    def run_with(**label):
        records = [{"text": "q", "label": number, "label_text": text} for number, text in enumerate("np")]
        columns = {"prompt": "text", "completion": "label_text"} | label
        return run_on(tmp_path, records, f"a.{suffix}", source={"columns": columns})

    with pytest.raises(InputError, match=r"may be its class.*`label: false`.*`label: label`"):
        run_with()
    run = run_with(label=False)
    assert (run.config.train.objective, sorted(trained_text(*all_batches(run)))) == ("next_token", sorted("n\0p\0"))
    assert run_with(label="label").config.train.objective == "kto"


def test_label_that_is_left_unread_hides_no_other_verdict(tmp_path):
    records = [chat("q", text) | {"label": 1, "kto_tag": text == "g"} for text in "gb"]
    run = run_on(tmp_path, records, train={"objective": "next_token"}, source={"columns": {"label": False}})
    assert trained_text(*all_batches(run)) == "g\0"


def test_named_label_may_say_yes_or_no(tmp_path):
    records = [chat("q", text) | {"liked": word} for text, word in (("g", "Yes"), ("b", "no"))]
    run = run_on(tmp_path, records, train={"objective": "next_token"}, source={"columns": {"label": "liked"}})
    assert trained_text(*all_batches(run)) == "g\0"


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_columns_are_mapped_to_a_chat(tmp_path, suffix):
    records = [{"Question": "q", "answer": "a", "rules": "s", "text": "no", "output": "no", "id": "7"}]
    columns = {"prompt": "question", "completion": "answer", "system": "rules"}
    run = run_on(tmp_path, records, f"a.{suffix}", source={"columns": columns})
    assert texts(run.batches.of_step(1)) == [("s:s\0|u:q\0|a:", "a\0")]
    assert "id" in run.config.data.sources[0].unused_columns
    swapped = run_on(
        tmp_path, records, f"a.{suffix}", source={"columns": {"prompt": "answer", "completion": "question"}}
    )
    assert trained_text(swapped.batches.of_step(1)) == "q\0"


@pytest.mark.parametrize(
    ("record", "columns", "expected"),
    [
        ({"q": "q", "c": "c", "output": "a"}, {"prompt": "q", "input": "c"}, [("u:q\n\nc\0|a:", "a\0")]),
        ({"q": "q", "input": "c", "output": "a"}, {"prompt": "q"}, [("u:q\n\nc\0|a:", "a\0")]),
        (PAIRS["TRL, implicit prompt"], {"messages": "chosen"}, [("u:q\0|a:", "g\0")]),
        ({"dialog": [USER, GOOD]}, {"messages": "dialog"}, [("u:q\0|a:", "g\0")]),
        (PAIR, {"chosen": "rejected", "rejected": "chosen"}, [("u:q\0|a:", "b\0|"), ("u:q\0|a:", "g\0|")]),
        (chat("q", "g") | {"thumbs": "TRUE"}, {"label": "thumbs"}, [("u:q\0|a:", "g\0|")]),
    ],
)
def test_each_part_can_be_mapped(tmp_path, record, columns, expected):
    assert texts(run_on(tmp_path, [record], source={"columns": columns}).batches.of_step(1)) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({}, "give it columns, such as {prompt: question, completion: answer}"),
        ({"columns": {"prompt": "query"}}, "has no field `query`, which columns.prompt names. It has question, answer"),
        ({"columns": {"prompt": "question"}}, "has `prompt`, but no `completion`"),
        ({"columns": {"prompt": "answer", "completion": "answer"}}, "gives the column answer to 2 parts"),
        ({"columns": {"prompt": "question", "messages": "answer"}}, "does not go with columns.prompt"),
        ({"columns": {"prompt": "question", "label": "answer"}}, "as its `answer`, which columns.label names"),
        ({"columns": {"prompt": "question"}, "text_column": "answer"}, "do not go with a text_column"),
    ],
)
def test_wrong_columns_are_refused(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        run_on(tmp_path, [{"question": "q", "answer": "a"}], source=source)


def test_last_turn_alone_can_be_trained(tmp_path):
    records = [chat("1", "2", "3", "4", "5")]
    assert trained_text(*all_batches(run_on(tmp_path, records))) == "2\x004\0"
    assert trained_text(*all_batches(run_on(tmp_path, records, train_on="last_turn"))) == "4\0"
    with pytest.raises(InputError, match=r"data\.train_on is set, but the data has no chats"):
        validate(tiny_spec(tmp_path, data={"train_on": "last_turn"}), ())
