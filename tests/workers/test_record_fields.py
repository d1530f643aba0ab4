"""Whatever in a record says what to train is honoured, or the job is refused with the file, line and field."""

import numpy as np
import pytest

from everstep.service.spec.validation import validate
from everstep.workers.contract.errors import InputError
from everstep.workers.data.chat_records import read_chats
from everstep.workers.storage.places import place_of
from tests.support.data import TEMPLATE, all_batches, chat, resolved, sequences, trained_text, write_lines
from tests.support.specs import tiny_spec

IDS = list(b"abcdef")


def flagged(**flag):
    first, unwanted, *rest = chat("q", "bad", "r", "good")["messages"]
    return {"messages": [first, unwanted | flag, *rest]}


def trained_on(folder, *records, **data):
    run = resolved(folder, write_lines(folder / "a.jsonl", records), chat_template=TEMPLATE, **data)
    return trained_text(*all_batches(run))


@pytest.mark.parametrize(
    "flag", [{"weight": 0}, {"train": False}, {"Training": "false"}, {"loss": False}, {"masked": True}], ids=str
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
    ],
    ids=lambda fields: " ".join(fields),
)
def test_labels_and_masks_of_a_tokenised_record_are_honoured(tmp_path, fields):
    assert trained_on(tmp_path, {"input_ids": IDS, **fields}) == "de"


def test_sequences_of_a_packed_record_stay_apart(tmp_path):
    record = {"input_ids": IDS, "labels": IDS, "position_ids": [0, 1, 2, 0, 1, 2]}
    run = resolved(tmp_path, write_lines(tmp_path / "a.jsonl", [record]))
    assert sorted(bytes(ids[:2]) for ids, _ in sequences(*all_batches(run))) == [b"ab", b"de"]
    assert sorted(trained_text(*all_batches(run))) == list("bcef")


def test_record_of_weight_zero_is_left_out(tmp_path):
    assert trained_on(tmp_path, chat("q", "bad") | {"weight": 0}, chat("q", "good") | {"weight": 1}) == "good\0"


def chats_of_table(folder, content):
    (folder / "a.csv").write_text(content)
    return list(read_chats(place_of(folder / "a.csv")))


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
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "has `chosen`, so it is preference data"),
        ({"prompt": "q", "completion": "a", "label": False}, "has `label`, so it is preference data"),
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
