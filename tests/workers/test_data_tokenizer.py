"""Training sees the tokens that transformers gives to whoever loads the model."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from everstep.workers.contract.config import ModelSource
from everstep.workers.contract.errors import InputError
from everstep.workers.data.tokenizer import DEFINITION, Tokenizer
from everstep.workers.storage import hub

SMOL = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(scope="module", params=["bytes", SMOL])
def pair(request, tmp_path_factory):
    """Ours, and transformers' for the files that we save and for the original."""
    folder, is_bytes = tmp_path_factory.mktemp("tokenizer"), request.param == "bytes"
    (Tokenizer.of_bytes() if is_bytes else Tokenizer.load(hub.pin(SMOL, "main", DEFINITION))).save(folder)
    places = [folder] if is_bytes else [folder, SMOL]
    return Tokenizer.load(ModelSource(str(folder))), [AutoTokenizer.from_pretrained(place) for place in places]


@given(text=st.text(min_size=1))
@example(text="Café  costs 12345.60\r\n\tin 東京 👩‍🎨, isn't it ?")
@example(text="a\0b<|endoftext|>c <|im_start|>")
@example(text="ended already<|endoftext|>")
def test_tokens_equal_those_of_transformers_with_one_end_token(pair, text):
    ours, others = pair
    for theirs in others:
        ids = theirs(text)["input_ids"]
        assert ours.encode([text])[0].tolist() == ids + [theirs.eos_token_id] * (ids[-1:] != [theirs.eos_token_id])
        assert ours.vocab_size == len(theirs)


def test_decoding_gives_the_text_back(pair):
    ours, _ = pair
    assert ours.decode(ours.encode(["Café 東京\n"])[0].tolist()) == "Café 東京\n<|endoftext|>"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (DEFINITION, "{}", "cannot be read"),
        ("tokenizer_config.json", "[]", "cannot be read"),
        *(("tokenizer_config.json", json.dumps({"eos_token": end}), "no end token") for end in (None, "</s>", 2)),
    ],
)
def test_damaged_tokenizer_is_refused(tmp_path, name, content, words):
    Tokenizer.of_bytes().save(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"model.tokenizer: .* {words}"):
        Tokenizer.load(ModelSource(str(tmp_path)))
