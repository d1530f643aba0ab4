"""Training sees the tokens that transformers gives to whoever loads the model."""

import json
from pathlib import Path

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from everstep.workers.contract.config import ModelSource
from everstep.workers.contract.errors import InputError
from everstep.workers.data import tokenizer as tokenizer_module
from everstep.workers.data.tokenizer import DEFINITION, Tokenizer
from everstep.workers.data.tokenizer_files import TokenizerFacts
from everstep.workers.storage import hub

SMOL = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(scope="module", params=["bytes", SMOL, "distilbert/distilgpt2", "EleutherAI/pythia-70m"])
def pair(request, tmp_path_factory):
    """Ours, and transformers' for the files that we save and for the original."""
    folder, is_bytes = tmp_path_factory.mktemp("tokenizer"), request.param == "bytes"
    (Tokenizer.of_bytes() if is_bytes else Tokenizer.load(hub.pin(request.param, "main", hub.CONFIG))).save(folder)
    places = [folder] if is_bytes else [folder, request.param]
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


LONG = Path(json.decoder.__file__).read_text() + "東京。\n" * 300 + "x" * 900 + " <|endoftext|> end\n\n"


def test_long_document_has_the_same_tokens_in_parts_as_whole(pair, monkeypatch):
    ours, (theirs, *_) = pair
    monkeypatch.setattr(tokenizer_module, "_PIECE_CHARACTERS", 50)
    documents = ["short", LONG, "also short"]
    assert [row[:-1].tolist() for row in ours.encode(documents)] == theirs(documents)["input_ids"]


def test_parts_get_no_start_token_or_leading_space_of_their_own(monkeypatch):
    """As Llama 2's tokenizer would give them. This one also has tokens that span words."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, special_tokens=["<s>", "</s>"], show_progress=False)
    backend.train_from_iterator(LONG.splitlines(keepends=True), trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 1)])
    ours = Tokenizer({DEFINITION: backend.to_str().encode()}, TokenizerFacts(end_id=1), "")
    monkeypatch.setattr(tokenizer_module, "_PIECE_CHARACTERS", 50)
    assert ours.encode([LONG])[0].tolist() == backend.encode(LONG).ids


def test_decoding_gives_the_text_back(pair):
    ours, _ = pair
    assert ours.decode(ours.encode(["Café 東京\n"])[0].tolist()) == "Café 東京\n<|endoftext|>"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (DEFINITION, "{}", "cannot be read"),
        ("tokenizer_config.json", "[]", "cannot be read"),
        ("tokenizer_config.json", '{"eos_token": 2}', "cannot be read"),
        ("tokenizer_config.json", '{"eos_token": null}', "no end token"),
    ],
)
def test_damaged_tokenizer_is_refused(tmp_path, name, content, words):
    Tokenizer.of_bytes().save(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"model.tokenizer: .* {words}"):
        Tokenizer.load(ModelSource(str(tmp_path)))
