"""From files of chats to packed rows."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from everstep.service.runs.validation import validate
from everstep.workers.contract.config import ModelSource
from everstep.workers.contract.errors import InputError
from everstep.workers.data.batches import UNTRAINED, Batches, data_facts, describe_data
from everstep.workers.data.row_tables import pack
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.storage.paths import storage_path
from tests.support.data import TEMPLATE, all_batches, chat, read_chats, resolved, sequences, trained_text, write_lines
from tests.support.specs import SHARED, needs_shared, start_run, tiny_spec

ASKED, ANSWER = 'Add, "please"\n\n1; 2', "Three é"
SYSTEM = {"role": "system", "content": "Hi"}
CLEAN = [SYSTEM, *chat(ASKED, ANSWER)["messages"]]
SHAPES = {
    "messages": {"id": 1, "prompt": "a summary", "messages": CLEAN},
    "cased": {"Messages": [{"Role": turn["role"].upper(), "Content": turn["content"]} for turn in CLEAN]},
    "parts": {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in CLEAN]},
    "sharegpt": {
        "system": "Hi",
        "conversations": [{"from": "human", "value": ASKED}, {"from": "GPT", "value": ANSWER}],
    },
    "alpaca": {"Instruction": 'Add, "please"', "input": "1; 2", "output": ANSWER, "system": "Hi"},
    "strings": {"prompt": ASKED, "completion": ANSWER, "system": "Hi"},
    "lists": {"prompt": CLEAN[:2], "completion": CLEAN[2:]},
}


def save(path, records, cell=json.dumps):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix in (".csv", ".tsv"):
        with open(path, "w", newline="") as file:
            writer = csv.writer(file, delimiter=";" if path.suffix == ".csv" else "\t")
            writer.writerow(records[0])
            writer.writerows([cell(v) if isinstance(v, list) else v for v in record.values()] for record in records)
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=1), "utf-16")
    else:
        write_lines(path, records)
    return str(path)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".tsv", ".parquet"])
def test_every_shape_in_every_format_gives_the_same_row(tmp_path, shape, suffix):
    run = resolved(tmp_path, save(tmp_path / f"a{suffix}", [SHAPES[shape]]), chat_template=TEMPLATE, seq_len=64)
    ((ids, _),) = sequences(*all_batches(run))
    assert bytes(ids).decode() == f"<s>Hi\0<u>{ASKED}\0<a>{ANSWER}\0"
    assert trained_text(*all_batches(run)) == f"{ANSWER}\0"


def messages_in(path):
    return [[turn.message for turn in read.turns] for read in read_chats(storage_path(path))]


def test_nan_that_pandas_wrote_for_a_missing_field_is_no_text(tmp_path):
    record = {"instruction": "a", "input": float("nan"), "system": float("nan"), "output": "b"}
    assert messages_in(save(tmp_path / "a.jsonl", [record])) == [chat("a", "b")["messages"]]


def test_list_that_pandas_wrote_in_a_cell_is_read(tmp_path):
    assert messages_in(save(tmp_path / "a.csv", [{"messages": CLEAN}], cell=repr)) == [CLEAN]


def test_tool_calls_are_the_same_from_sharegpt_openai_and_parquet(tmp_path):
    calls = [{"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": {"b": "c"}}]

    def openai(call, arguments):
        calling = {"role": "assistant", "content": None, "tool_calls": [{"function": call | {"arguments": arguments}}]}
        return {"messages": [{"role": "user", "content": "q"}, calling, {"role": "tool", "content": "r"}]}

    def sharegpt(call):
        said = {"human": "q", "function_call": json.dumps(call), "observation": "r"}
        return {"conversations": [{"from": speaker, "value": text} for speaker, text in said.items()]}

    first, *others = (
        messages_in(save(tmp_path / "a.jsonl", [sharegpt(call) for call in calls])),
        messages_in(save(tmp_path / "b.jsonl", [openai(call, json.dumps(call["arguments"])) for call in calls])),
        messages_in(save(tmp_path / "c.parquet", [openai(call, call["arguments"]) for call in calls])),
    )
    assert [messages[1]["tool_calls"][0]["function"] for messages in first] == calls
    assert others == [first, first]


@pytest.mark.parametrize(
    ("record", "trained"),
    [
        ({"prompt": chat("a", "b", "c")["messages"], "completion": "d"}, "d\0"),
        ({"instruction": "c", "output": 42, "history": [["a", "b"]]}, "b\x0042\0"),
        ({"messages": [*chat("a")["messages"], {"role": "assistant", "content": "b", "weight": 0}, *CLEAN[2:]]}, None),
        ({"text": "ab", "instruction": "c", "output": "d"}, "d\0"),
    ],
)
def test_only_what_the_record_offers_as_an_answer_is_trained(tmp_path, record, trained):
    run = resolved(tmp_path, write_lines(tmp_path / "a.jsonl", [record]), chat_template=TEMPLATE)
    assert trained_text(*all_batches(run)) == (trained or f"{ANSWER}\0")


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": [{"role": "narrator", "content": "a"}]}, "has the role 'narrator'"),
        ({"messages": [{"content": "a"}]}, "has a message with no `role`"),
        ({"messages": [{"role": "user", "text": "a"}]}, "has a message of user with no `content`"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "has .* as a message's content"),
        ({"conversations": [{"from": "human", "value": None}]}, "has null as a message of the user"),
        ({"messages": ["a"]}, "has a message that is not an object"),
        ({"messages": "a"}, 'has "a" as its `messages`'),
        ({"messages": None}, "has null as its `messages`"),
        ({"conversations": [{"from": "function_call", "value": "f("}]}, "has a tool call that cannot be read"),
        ({"instruction": "a"}, "has `instruction`, but no `output`"),
        ({"prompt": "\ud83d", "completion": "a"}, "has half of a surrogate pair"),
        ({"text": "a"}, "has no `messages` field, only text"),
    ],
)
def test_bad_chat_is_refused_by_field_file_and_line_before_any_tokenising(tmp_path, record, words):
    good, bad = write_lines(tmp_path / "a.jsonl", [chat("a", "b")]), tmp_path / "b.jsonl"
    data = {"train": good, "eval": write_lines(bad, [chat("a", "b"), record]), "chat_template": TEMPLATE}
    with pytest.raises(InputError, match=f"^data.eval: {bad} line 2 {words}"):
        validate(tiny_spec(tmp_path, data=data), ())


def test_base_model_is_refused_until_it_is_given_a_template_which_is_then_saved(tmp_path):
    data = {"train": write_lines(tmp_path / "a.jsonl", [chat("a", "b")])}
    with pytest.raises(InputError, match=r"has no chat template.* data\.chat_template"):
        validate(tiny_spec(tmp_path, data=data), ())
    (tmp_path / "t.jinja").write_text(TEMPLATE, "utf-8-sig")
    config = start_run(tiny_spec(tmp_path, data=data | {"chat_template": "t.jinja"}))
    assert Tokenizer.load(ModelSource(f"{config.output}/tokenizer")).facts.chat_templates == {"default": TEMPLATE}
    assert (config.data.turn_end_ids, config.data.template_token_ids) == ((0,), (0,))
    assert trained_text(Batches.of_run(config).of_step(1, range(1))) == "b\0"


CHATS = [chat(f"{number}", "x" * (number % 17) + ".") for number in range(60)]


def test_packed_examples_are_those_of_single_rows_and_each_comes_once(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", CHATS)
    packed, single = (resolved(tmp_path, path, chat_template=TEMPLATE, seq_len=64, pack=pack) for pack in (True, False))
    found = sorted(sequences(*all_batches(packed)))
    assert found == sorted(sequences(*all_batches(single)))
    assert sorted(int(bytes(ids[3:]).partition(b"\0")[0]) for ids, _ in found) == list(range(60))
    assert all(
        label in (UNTRAINED, next_id) for ids, labels in found for label, next_id in zip(labels, ids[1:], strict=False)
    )
    assert {labels[-1] for _, labels in found} == {UNTRAINED}
    assert (single.config.train.steps, packed.config.train.steps) == (8, 3)
    assert "3 steps of 8 x 64 tokens (about 20.0 examples a step), 1 epochs of 60 chats" in describe_data(packed.config)
    for row, origins in enumerate(packed.batches.origins(1)):
        asked = [
            int(bytes(ids[3:]).partition(b"\0")[0]) for ids, _ in sequences(packed.batches.of_step(1)[row : row + 1])
        ]
        assert [(origin.path, origin.document - 1) for origin in origins] == [(path, number) for number in asked]


@given(st.lists(st.integers(1, 20), min_size=1))
def test_no_row_overflows_and_at_most_one_is_half_empty(lengths):
    filled = np.bincount(pack(np.array(lengths), 20), lengths)
    assert filled.max() <= 20
    assert (filled <= 10).sum() <= 1


@needs_shared
def test_real_instructions_leave_under_a_hundredth_of_the_rows_empty(tmp_path):
    run = resolved(tmp_path, str(SHARED / "data/corpora/alpaca_en_demo.json"), chat_template=TEMPLATE, seq_len=4096)
    (source,) = data_facts(run.config)["sources"]
    assert (source["examples"], source["tokens"] / (source["rows"] * 4096) > 0.99) == (999, True)


UNEVEN = [chat("a", "fits"), chat("a", "b" * 40), chat("a" * 40, "late"), chat("no answer"), chat("a", " ")]


@pytest.mark.parametrize(
    ("too_long", "counts", "trained", "words"),
    [
        ("cut", (1, 0, 3), "fits\0" + "b" * 24, "(1 cut, 3 left out with nothing to train on)"),
        ("drop", (0, 2, 2), "fits\0", "(2 dropped as too long, 2 left out with nothing to train on)"),
    ],
)
def test_long_and_empty_chats_are_counted(tmp_path, too_long, counts, trained, words):
    run = resolved(tmp_path, write_lines(tmp_path / "a.jsonl", UNEVEN), chat_template=TEMPLATE, too_long=too_long)
    assert tuple(data_facts(run.config)[fate] for fate in ("cut", "dropped", "empty")) == counts
    assert sorted(trained_text(*all_batches(run))) == sorted(trained)
    assert words in describe_data(run.config)


@pytest.mark.parametrize("before", [0, 150], ids=["in the sample", "beyond it"])
def test_long_chat_can_fail_the_job_by_its_line(tmp_path, before):
    path = write_lines(tmp_path / "a.jsonl", UNEVEN[:1] * before + UNEVEN)
    with pytest.raises(InputError, match=f"line {before + 2} is a chat of 49 tokens, more than data.seq_len of 32"):
        resolved(tmp_path, path, chat_template=TEMPLATE, too_long="fail")


def test_chats_with_no_answer_at_all_are_refused(tmp_path):
    with pytest.raises(InputError, match="has nothing to train on"):
        resolved(tmp_path, write_lines(tmp_path / "a.jsonl", UNEVEN[2:]), chat_template=TEMPLATE)


def test_held_out_chats_are_never_trained_on(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", CHATS)
    run, whole = (resolved(tmp_path, path, chat_template=TEMPLATE, eval=share) for share in (0.1, None))
    held = list(sequences(run.batches.held_out(range(100))))
    assert len(held) == 6
    assert sorted([*held, *sequences(*all_batches(run))]) == sorted(sequences(*all_batches(whole)))
