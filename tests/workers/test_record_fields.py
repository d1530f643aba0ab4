"""Whatever in a record says what to train is honoured, or the job is refused with the file, line and field."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from everstep.service.runs.validation import validate
from everstep.workers.contract.errors import InputError
from everstep.workers.storage.paths import storage_path
from tests.support.data import TEMPLATE, all_batches, chat, read_chats, resolved, sequences, trained_text, write_lines
from tests.support.specs import tiny_spec

IDS = list(b"abcdef")


def flagged(**flag):
    first, unwanted, *rest = chat("q", "bad", "r", "good")["messages"]
    return {"messages": [first, unwanted | flag, *rest]}


def trained_on(folder, *records, **data):
    run = resolved(folder, write_lines(folder / "a.jsonl", records), chat_template=TEMPLATE, **data)
    return trained_text(*all_batches(run))


@pytest.mark.parametrize(
    "flag",
    [
        *({"weight": 0}, {"train": False}, {"Training": "false"}, {"loss": False}, {"masked": True}),
        *({"label": False}, {"label": "rejected"}, {"ignore": True}, {"do_train": False}, {"train_on_turn": False}),
    ],
    ids=str,
)
def test_turn_that_is_flagged_is_context_only(tmp_path, flag):
    assert trained_on(tmp_path, flagged(**flag)) == "good\0"


@pytest.mark.parametrize(
    "fields",
    [
        {"labels": [-100, -100, -100, *b"de", -100]},
        {"completion_mask": [0, 0, 0, 1, 1, 0]},
        {"assistant_masks": [0, 0, 0, 1, 1, 1], "attention_mask": [1, 1, 1, 1, 1, 0]},
        {"labels": [-100, -100, *b"cde", -100], "loss_mask": [0, 0, 0, 1, 1, 1], "text": "unused"},
        *({name: [0, 0, 0, 1, 1, 0]} for name in ("assistant_mask", "response_mask", "labels_mask")),
        *({name: [-100, -100, -100, *b"de", -100]} for name in ("label_ids", "label")),
        {"loss_mask": [0, 0, 0, 1, 1, 0], "token_type_ids": [0, 0, 1, 1, 1, 1], "label": 0, "pos": [3, 1, 4, 1, 5, 9]},
    ],
    ids=lambda fields: " ".join(fields),
)
def test_labels_and_masks_of_a_tokenised_record_are_honoured(tmp_path, fields):
    assert trained_on(tmp_path, {"input_ids": IDS, **fields}) == "de"


@pytest.mark.parametrize("labels", [{"labels": IDS}, {}], ids=["labels", "no labels"])
@pytest.mark.parametrize("packing", [{"position_ids": [0, 1, 2, 0, 1, 2]}, {"seq_lengths": [3, 3]}], ids=str)
def test_sequences_of_a_packed_record_stay_apart(tmp_path, labels, packing):
    record = {"input_ids": IDS, **labels, **packing}
    run = resolved(tmp_path, write_lines(tmp_path / "a.jsonl", [record]))
    assert sorted(bytes(ids[:2]) for ids, _ in sequences(*all_batches(run))) == [b"ab", b"de"]
    assert sorted(trained_text(*all_batches(run))) == list("bcef")


def test_record_of_weight_zero_is_left_out(tmp_path):
    assert trained_on(tmp_path, chat("q", "bad") | {"weight": 0}, chat("q", "good") | {"weight": 1}) == "good\0"


@pytest.mark.parametrize(("name", "bad"), [("train", False), ("do_train", 0), ("ignore", True)])
def test_record_that_is_flagged_is_left_out(tmp_path, name, bad):
    assert trained_on(tmp_path, chat("q", "bad") | {name: bad}, chat("q", "good") | {name: not bad}) == "good\0"
    assert trained_on(tmp_path, {"text": "-bad", name: bad}, {"text": "-good", name: not bad}) == "good\0"


def test_label_that_is_no_verdict_and_a_flag_that_asks_nothing_change_nothing(tmp_path):
    messages = [turn | {"ignore": False, "label": "quality:4"} for turn in chat("q", "good")["messages"]]
    assert trained_on(tmp_path, {"messages": messages, "label": "maths", "labels": ["easy"]}) == "good\0"


def test_answer_in_a_prompt_is_trained_if_its_flag_asks(tmp_path):
    assert trained_on(tmp_path, {"prompt": flagged(weight=1)["messages"][:3], "completion": "c"}) == "bad\0c\0"


def answered(**fields):
    return {"messages": [*chat("q")["messages"], {"role": "assistant", "content": "", **fields}]}


CALL = {"name": "f", "arguments": {"a": 1}}
CALLED, THOUGHT = '{"name": "f", "arguments": {"a": 1}}', "<think>\nHm.\n</think>\n\na"


@pytest.mark.parametrize(
    ("record", "trained"),
    [
        (answered(tool_calls=[{"name": "f", "args": {"a": 1}, "id": "1", "type": "tool_call"}]), CALLED),
        (answered(tool_calls=[{"name": "f", "arguments": "{}", "input": {"a": 1}}]), CALLED),
        (answered(tool_calls=[], function_call=CALL), CALLED),
        (answered(tool_calls=[{"function": CALL, "index": 0}], function_call=CALL), CALLED),
        (answered(function_calls=[CALL]), CALLED),
        (answered(content=None, function_calls="f(a=1)"), "f(a=1)"),
        (answered(refusal="No."), "No."),
        (answered(content="a", reasoning_content="", reasoning="Hm."), THOUGHT),
        (answered(content="a", thought="Hm."), THOUGHT),
        (answered(content="a", tool_plan="Hm."), THOUGHT),
        (answered(content="Hm. a", thought="Hm."), "Hm. a"),
        ({"messages": [], "prompt": "q", "completion": "a"}, "a"),
        ({"prompt": "q", "completion": "", "response": "a"}, "a"),
        (chat("q") | {"completion": "[]"}, "[]"),
    ],
    ids=str,
)
def test_all_that_the_assistant_says_is_trained(tmp_path, record, trained):
    run = resolved(tmp_path, write_lines(tmp_path / "a.jsonl", [record]), chat_template=TEMPLATE, seq_len=64)
    assert (trained_text(*all_batches(run)), run.config.data.sources[0].unused_columns) == (f"{trained}\0", ())


def saved(path, records):
    if path.suffix != ".parquet":
        return write_lines(path, records)
    pq.write_table(pa.Table.from_pylist(records), path)
    return str(path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_answer_that_the_messages_have_already_is_trained_once_and_listed(tmp_path, name):
    run = resolved(tmp_path, saved(tmp_path / name, [chat("q", "a") | {"response": "a"}]), chat_template=TEMPLATE)
    assert (trained_text(*all_batches(run)), run.config.data.sources[0].unused_columns) == ("a\0", ("response",))


def test_system_column_is_kept_beside_another_system_message(tmp_path):
    messages = [{"role": "system", "content": "one"}, *chat("q", "a")["messages"]]
    path = write_lines(tmp_path / "a.jsonl", [{"messages": messages, "system": text} for text in ("one", "two")])
    told = [[turn.message["content"] for turn in read.turns[:-2]] for read in read_chats(storage_path(path))]
    assert told == [["one"], ["two", "one"]]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    "column", [{"keep": [0, 0, 0, 1, 1, 1]}, {"y": [-100, *IDS[1:]]}, {"token_weights": [0.5] * 6}], ids=str
)
def test_unknown_column_that_looks_like_a_mask_is_refused(tmp_path, name, column):
    with pytest.raises(InputError, match=f"1 has `{next(iter(column))}`, which looks like a mask or labels"):
        resolved(tmp_path, saved(tmp_path / name, [{"input_ids": IDS, **column}]))


@pytest.mark.parametrize(
    ("first", "words"),
    [({}, "is packed by its `seq_lengths`"), ({"labels": IDS, "seq_lengths": [6]}, "has no `labels` or mask")],
)
def test_packed_record_that_differs_from_the_first_is_refused(tmp_path, first, words):
    with pytest.raises(InputError, match=f"line 2 {words}"):
        trained_on(tmp_path, {"input_ids": IDS, **first}, {"input_ids": IDS, "seq_lengths": [3, 3]})


def chats_of_table(folder, content):
    (folder / "a.csv").write_text(content)
    return list(read_chats(storage_path(folder / "a.csv")))


@pytest.mark.parametrize("ending", [".00", ",00", "E+00", ".000000000000000000e+00"])
def test_weight_may_be_formatted_as_a_spreadsheet_does(tmp_path, ending):
    chats = chats_of_table(tmp_path, f"prompt;completion;weight\nq;bad;0{ending}\nq;good;1{ending}\n")
    assert [one.turns[-1].is_trained for one in chats] == [False, True]


@pytest.mark.parametrize(
    "names", ["Sample Weight,Enable Thinking", "sample-weight,enable-thinking", "sampleWeight,enableThinking"]
)
def test_column_that_is_named_in_words_is_honoured(tmp_path, names):
    (read,) = chats_of_table(tmp_path, f"prompt,completion,{names}\nq,a,0,FALSE\n")
    assert (read.turns[-1].is_trained, read.arguments) == (False, {"enable_thinking": False})


def test_flag_of_a_turn_may_be_in_camel_case(tmp_path):
    assert trained_on(tmp_path, flagged(lossMask=0)) == "good\0"


def test_record_with_a_chat_and_a_text_is_a_chat_unless_the_spec_asks_for_the_text(tmp_path):
    record = chat("q", "answer") | {"text": "-text"}
    assert (trained_on(tmp_path, record), trained_on(tmp_path, record, format="text")) == ("answer\0", "text\0")


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (chat("q", "a") | {"preferred_output": "b"}, "has `preferred_output`, so it is preference data"),
        (chat("q", "a") | {"labels": [False]}, "has `labels`, so it is preference data"),
        (chat("q", "a") | {"train": "no"}, 'has "no" as its `train`'),
        (flagged(use_for_training=False), "has false as a message's `use_for_training`"),
        (chat("q", "a") | {"completion": "b"}, "has a `completion` that would not be trained"),
        (answered(tool_calls=[{"name": "f", "kwargs": {"a": 1}}]), "has a tool call with `kwargs`"),
        (answered(tool_calls=[CALL | {"args": {"b": 2}}]), "has a tool call with both `arguments` and `args`"),
        (answered(content="a", refusal="No."), "has a message with both `content` and `refusal`"),
        (answered(thinking_blocks=[{"thinking": "Hm."}]), "has a message's reasoning only in `thinking_blocks`"),
        *(
            (chat("q", "a") | {key: ["a.png"]}, f"has `{key}`, but only")
            for key in ("image_urls", "image_paths", "img")
        ),
        (chat([{"type": "image", "text": ""}], "a"), "has a picture, video or audio in a message"),
        (chat("q", "a") | {"images": ["a.png"]}, "has `images`, but only text is trained"),
        (chat([{"type": "image", "url": "a.png"}], "a"), "has .* as a message's content"),
        (flagged(weight=0.5), "has 0.5 as a message's `weight`"),
        (flagged(train_detail=[{"begin_offset": 0}]), "has .* as a message's `train_detail`"),
        (chat("q", "a") | {"loss_mask": [0, 1]}, "has `loss_mask`"),
        (chat("q", "a") | {"sample_weight": 2}, "has 2 as its `sample_weight`"),
        (chat("q", "a") | {"weight": "1,000"}, 'has "1,000" as its `weight`'),
        (chat("q", "a") | {"enable_thinking": "no"}, 'has "no" as its `enable_thinking`'),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_validate_and_beyond_its_sample(tmp_path, record, words):
    data = {"train": write_lines(tmp_path / "a.jsonl", [chat("q", "a"), record]), "chat_template": TEMPLATE}
    with pytest.raises(InputError, match=rf"a\.jsonl line 2 {words}"):
        validate(tiny_spec(tmp_path, data=data), ())
    with pytest.raises(InputError, match=rf"a\.jsonl line 301 {words}"):
        trained_on(tmp_path, *[chat("q", "a")] * 300, record)


def test_shifted_labels_are_refused(tmp_path):
    with pytest.raises(InputError, match="line 1 has `labels` that are neither its `input_ids` nor -100"):
        trained_on(tmp_path, {"input_ids": IDS, "labels": [*IDS[1:], -100]})


def test_validate_lists_unused_columns_once_and_gives_the_share_of_answers_that_is_cut(tmp_path):
    records = [chat("q", "a" * length) | {"id": length, "source": "web"} for length in (15, 31)]
    data = {"train": write_lines(tmp_path / "a.jsonl", records), "chat_template": TEMPLATE, "seq_len": 28}
    columns, cut = validate(tiny_spec(tmp_path, data=data), ()).notes
    assert columns == "Columns that are not used: id, source."
    assert f"leaves out {12 / 48:.1%} of the answers' tokens" in cut


@pytest.mark.parametrize("rows", [[[*b"ab", 0, 0, 0], [*b"cdef", 0]], [*b"ab", 0, 0, 0, *b"cdef", 0]])
def test_padding_of_an_array_is_not_trained(tmp_path, rows):
    np.save(tmp_path / "a.npy", np.array(rows))
    assert trained_text(*all_batches(resolved(tmp_path, "a.npy"))) == "b\0cdef\0"
