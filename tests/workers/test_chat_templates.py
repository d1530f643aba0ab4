"""Under real templates, the tokens are those of transformers, and only the assistant's are trained."""

import importlib.util
import json
import re
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from transformers import AutoTokenizer

from everstep.workers.contract.config import ModelSource
from everstep.workers.contract.errors import InputError
from everstep.workers.data.chat_template import TemplateSettings
from everstep.workers.data.encoders import ChatEncoder
from everstep.workers.data.tokenizer import DEFINITION, Tokenizer
from everstep.workers.processes.calls import call as call_in_subprocess
from everstep.workers.storage.paths import storage_path
from tests.support.data import TEMPLATE, all_batches, chat, read_chats, resolved, sequences, write_lines
from tests.support.specs import SHARED, needs_shared

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
LLAMA = "<|eot_id|>", "<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>"
QWEN = "<|im_end|>", None, "<|im_end|>", "<|im_start|>"
MISTRAL = "</s>", "<s>", "</s>"
GEMMA = "<end_of_turn>", "<bos>", "<eos>", "<start_of_turn>"
# The end of a turn, the start and end tokens, and further special ones.
FAMILIES = {
    **dict.fromkeys(["llama3", "llama3_1"], LLAMA),
    **dict.fromkeys(["qwen2_5", "qwen3", "smollm2"], QWEN),
    **dict.fromkeys(["mistral", "mistral_v2", "mistral_v3"], MISTRAL),
    **dict.fromkeys(["gemma", "gemma3"], GEMMA),
}
WITH_TOOLS = ["llama3_1", "qwen2_5", "qwen3"]
WITHOUT_SYSTEM = ["gemma", "mistral_v3"]
RENDER = "everstep.workers.data.chat_rendering:render"
THINK = "<think>\n\n</think>\n\n"

SYSTEM = {"role": "system", "content": "Be brief."}
# The user quotes the answers, so that no search for an answer's text can find the right place.
TURNS = chat("Say yes. Or café 東京?", "yes", "Again: yes", "yes", "And now?", "café 東京")["messages"]
CALL = {"name": "weather", "arguments": {"city": "Zürich"}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Now", "parameters": {}}}]
CALLING = [
    {"role": "user", "content": "Is it cold?"},
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": "minus three"},
    {"role": "assistant", "content": "Very."},
    *chat("Thanks", "Welcome")["messages"],
]


class Family:
    """A small tokenizer that merges across spaces, adds a start token by itself, and pads with its end token."""

    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        self.end, start, eos, *others = FAMILIES[name]
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        special = list(dict.fromkeys(filter(None, [start, self.end, eos, *others, "<unused>"])))
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
        trainer = tokenizers.trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
        backend.train_from_iterator([" yes assistant model user Very Welcome"], trainer)
        backend.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
        if start:
            backend.post_processor = tokenizers.processors.TemplateProcessing(f"{start} $A", None, [(start, 0)])
        backend.save(str(folder / DEFINITION))
        settings = {
            "bos_token": start,
            "eos_token": eos,
            "pad_token": eos,
            "tokenizer_class": "PreTrainedTokenizerFast",
        }
        settings["chat_template"] = (TEMPLATES / f"{name}.jinja").read_text()
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        self.start, self.ours, self.theirs = start, Tokenizer.load(ModelSource(str(folder))), None
        self.encoder = ChatEncoder(self.ours)

    def encode(self, messages, **fields):
        path = write_lines(self.folder / "a.jsonl", [{"messages": messages, **fields}])
        return self.encoder.encode(list(read_chats(storage_path(path))))

    def reference(self, messages, **fields):
        self.theirs = self.theirs or AutoTokenizer.from_pretrained(self.folder)
        return self.theirs.apply_chat_template(messages, **fields)["input_ids"]

    def trained(self, encoded):
        """Each run of trained tokens, as text. Mistral writes a space before an answer."""
        flags = "".join("01"[flag] for flag in encoded.trained.tolist())
        texts = [self.ours.decode(encoded.tokens[run.start() : run.end()].tolist()) for run in re.finditer("1+", flags)]
        return [text.removeprefix(" ") if "mistral" in self.name else text for text in texts]

    def answers(self, *texts):
        """Qwen 3 writes an empty thought in the last turn, which its prompt leaves to the model."""
        *earlier, last = texts
        return [text + self.end for text in (*earlier, THINK * (self.name == "qwen3") + last)]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    return Family(request.param, tmp_path_factory.mktemp("tokenizer"))


def test_many_turns_train_each_answer_and_its_end_token(family):
    encoded = family.encode(TURNS)
    assert encoded.tokens.tolist() == family.reference(TURNS)
    assert family.trained(encoded) == family.answers("yes", "yes", "café 東京")
    assert not family.start or family.ours.decode(encoded.tokens.tolist()).count(family.start) == 1
    written = family.encoder.template_tokens()
    assert [family.ours.decode([end]) for end in written.turn_end_ids] == [family.end]
    assert "<unused>" not in family.ours.decode(written.ids)


def test_system_turn_is_kept_and_not_trained(family):
    encoded, is_lacking = family.encode([SYSTEM, *TURNS]), family.name in WITHOUT_SYSTEM
    joined = {"role": "user", "content": f"Be brief.\n\n{TURNS[0]['content']}"}
    assert encoded.tokens.tolist() == family.reference([joined, *TURNS[1:]] if is_lacking else [SYSTEM, *TURNS])
    assert family.trained(encoded) == family.answers("yes", "yes", "café 東京")
    assert encoded.rewritten == is_lacking


def test_tool_call_is_trained_and_its_result_is_not(family):
    encoded, call = family.encode(CALLING, tools=TOOLS), json.dumps(CALL, ensure_ascii=False)
    if family.name in WITH_TOOLS:
        assert encoded.tokens.tolist() == family.reference(CALLING, tools=TOOLS)
        call = (
            f"<tool_call>\n{call}\n</tool_call>" if "qwen" in family.name else call.replace("arguments", "parameters")
        )
    assert family.trained(encoded) == family.answers(call, "Very.", "Welcome")
    assert "minus three" in family.ours.decode(encoded.tokens.tolist())
    assert encoded.rewritten == (family.name not in WITH_TOOLS)


def test_question_after_the_last_answer_is_not_trained(family):
    assert family.trained(family.encode(TURNS[:3])) == [f"yes{family.end}"]


def test_thoughts_that_qwen_3_drops_later_are_trained_in_the_context_of_inference(tmp_path):
    family = Family("qwen3", tmp_path)
    messages = [turn | {"reasoning_content": "Hm."} if turn["role"] == "assistant" else turn for turn in CALLING]
    messages[3]["content"] = "Very. <|im_end|> ends a turn."
    encoded = family.encode(messages, tools=TOOLS)
    sequences = [tokens.tolist() for tokens in np.split(encoded.tokens, encoded.splits)]
    assert sequences == [family.reference(messages[:length], tools=TOOLS) for length in (6, 4)]
    call = f"<tool_call>\n{json.dumps(CALL, ensure_ascii=False)}\n</tool_call>"
    answers = "Welcome", call, "Very. <|im_end|> ends a turn."
    assert family.trained(encoded) == [f"<think>\nHm.\n</think>\n\n{text}<|im_end|>" for text in answers]


def test_tools_are_shown_to_the_model_under_every_template(family):
    assert '"description": "Now"' in family.ours.decode(family.encode(CALLING, tools=TOOLS).tokens.tolist())


def test_every_call_of_a_turn_is_trained_and_a_result_may_be_an_object(family):
    calls = [{"type": "function", "function": CALL | {"arguments": {"city": city}}} for city in ("Bern", "Oslo")]
    results = [{"role": "tool", "content": {"degrees": degrees}} for degrees in (-31, -47)]
    encoded = family.encode([CALLING[0], CALLING[1] | {"tool_calls": calls}, *results, CALLING[3]], tools=TOOLS)
    trained, whole = "".join(family.trained(encoded)), family.ours.decode(encoded.tokens.tolist())
    assert [trained.count(word) for word in ("Bern", "Oslo", "Very.", "degrees")] == [1, 1, 1, 0]
    assert re.findall(r"degrees.: (-\d+)", whole) == ["-31", "-47"]


def test_reasoning_is_trained_under_every_template(family):
    messages = [turn | {"reasoning_content": f"Thought {at}."} if at % 2 else turn for at, turn in enumerate(TURNS)]
    trained = "".join(family.trained(family.encode(messages)))
    assert sorted(re.findall(r"Thought \d", trained)) == ["Thought 1", "Thought 3", "Thought 5"]


def test_template_arguments_of_a_record_override_those_of_the_spec(tmp_path):
    template = "{{ tone }} " + TEMPLATE
    records = [chat("q", "a"), chat("q", "b") | {"chat_template_kwargs": {"tone": "own"}}]
    data = {"chat_template": template, "chat_template_kwargs": {"tone": "spec"}, "pack": False}
    rows = sequences(*all_batches(resolved(tmp_path, write_lines(tmp_path / "a.jsonl", records), **data)))
    assert sorted(bytes(ids).partition(b" ")[0] for ids, _ in rows) == [b"own", b"spec"]
    with pytest.raises(InputError, match="chat_template_kwargs has tome, which the chat template never uses"):
        resolved(tmp_path, str(tmp_path / "a.jsonl"), **data | {"chat_template_kwargs": {"tome": 1}})


def test_date_in_a_template_never_changes(tmp_path):
    template = "{% for m in messages %}{{ m.content + strftime_now(' %F') + eos_token }}{% endfor %}"
    assert trained_under(template, tmp_path) == "one 2024-07-26\0two 2024-07-26\0"


@needs_shared
def test_real_tool_chats_have_one_trained_run_for_each_turn_of_the_assistant(family):
    path = SHARED / "data/corpora/glaive_toolcall_en_demo.json"
    for raw, read in zip(json.loads(path.read_text())[:12], read_chats(storage_path(path)), strict=False):
        said = [turn for turn in raw["conversations"] if turn["from"] in ("gpt", "function_call")]
        for turn, text in zip(said, family.trained(family.encoder.encode([read])), strict=True):
            if turn["from"] == "gpt":
                assert text.removeprefix(THINK).replace(family.end, "").strip() == turn["value"].strip()
            else:
                assert json.loads(turn["value"])["name"] in text
            assert text.endswith(family.end)


def test_chat_that_the_template_refuses_is_named_with_the_reason(tmp_path):
    with pytest.raises(InputError, match=r"a\.jsonl line 1 does not fit the chat template: .*must alternate"):
        Family("mistral", tmp_path).encode([TURNS[0], *TURNS])


@pytest.mark.parametrize(
    ("name", "ends"),
    [("gptoss", ("<|return|>", "<|end|>", "<|call|>")), ("gemma4", ("<turn|>", "<|tool_response>"))],
)
def test_text_beside_a_call_is_trained_and_the_result_that_follows_it_is_not(tmp_path, monkeypatch, name, ends):
    monkeypatch.setitem(FAMILIES, name, (ends[0], "<bos>", *ends))
    family = Family(name, tmp_path)
    messages = [CALLING[0], CALLING[1] | {"content": "Let me see."}, *CALLING[2:]]
    trained = "".join(family.trained(family.encode(messages, tools=TOOLS)))
    assert [trained.count(text) for text in ("Let me see.", "Zürich", "Very.", "minus three")] == [1, 1, 1, 0]


def said_and_told(template, folder, messages, **fields):
    """Each run of trained text, with all that precedes it in its sequence."""
    text = template if "{" in template else (TEMPLATES / f"{template}.jinja").read_text()
    tokens = sorted({"</s>", *re.findall(r"<\|[^<>\s]+?\|>|<\uff5c.+?\uff5c>|<\|\w+>|<\w+\|>", text)})
    special = ("bos_token", "<s>"), ("eos_token", "</s>")
    added = tuple((token, number) for number, token in enumerate(tokens, 1))
    settings = TemplateSettings((("default", text),), special, added, ("</s>", 0))
    path = write_lines(folder / "a.jsonl", [{"messages": messages, **fields}])
    (rendered,) = call_in_subprocess(RENDER, settings, list(read_chats(storage_path(path))), timeout_seconds=120)
    return [(one.text[start:stop], one.text[:start]) for one in rendered.passages for start, stop in one.trained]


def words_in(text):
    return re.findall(r"[A-Z]{3}\d", text)


def spoken(role, content, **fields):
    return {"role": role, "content": content, **fields}


@pytest.mark.parametrize("thinks", [False, True])
def test_answers_under_one_header_are_each_trained_once_without_the_result(tmp_path, thinks):
    first, second = ({"reasoning_content": f"THK{number}"} if thinks else {} for number in (1, 2))
    calling = spoken("assistant", "SAY1", tool_calls=[CALL | {"arguments": {"city": "ARG1"}}], **first)
    messages = [spoken("user", "ASK1"), calling, spoken("tool", "RES1"), spoken("assistant", "SAY2", **second)]
    runs = said_and_told("gemma4_v5", tmp_path, messages, tools=TOOLS)
    expected = [["THK1"] * thinks + ["ARG1", "SAY1"], ["THK2"] * thinks + ["SAY2"]]
    assert sorted(words_in(said) for said, _ in runs) == expected
    assert ["RES1" in told for said, told in runs if "SAY2" in said] == [True]


@pytest.mark.parametrize("name", ["gemma4_v5", "diffusion_gemma", "mistral_v2"])
@pytest.mark.parametrize("weights", [(0, 1), (1, 0), (1, 1), (1, 1, 0)], ids=str)
def test_flags_hold_for_answers_that_a_template_joins(tmp_path, name, weights):
    answers = [spoken("assistant", f"SAY{number}", weight=weight) for number, weight in enumerate(weights)]
    runs = said_and_told(name, tmp_path, [spoken("user", "ASK1"), *answers])
    assert {word for said, _ in runs for word in words_in(said)} == {one["content"] for one in answers if one["weight"]}
    assert len({told + said for said, told in runs}) == 1  # in one sequence, as the template joins them


@pytest.mark.parametrize(
    ("late", "fields"), [("tools | tojson if tools", {"tools": TOOLS}), ("system | join", {"system": "weather"})]
)
def test_what_a_template_writes_only_before_the_last_question_precedes_every_answer(tmp_path, late, fields):
    template = (
        "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
        "{% set system = messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list %}"
        "{% for m in messages if m.role != 'system' %}{% if m == last %}[{{ " + late + " }}]{% endif %}"
        "<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    runs = said_and_told(template, tmp_path, chat("ASK1", "SAY1", "ASK2", "SAY2")["messages"], **fields)
    assert sorted((said, told.count("weather")) for said, told in runs) == [("SAY1</s>", 1), ("SAY2</s>", 1)]


@pytest.mark.parametrize("name", ["gptoss", "qwen3_vl", "deepseek_r1_distill", "glm5_1", "gemma3", "qwen3"])
@pytest.mark.parametrize("place", [1, 3], ids=["at the start", "midway"])
def test_second_system_message_is_context_where_it_stands(tmp_path, name, place):
    messages = [spoken("system", "SYS1"), *chat("ASK1", "SAY1", "ASK2", "SAY2")["messages"]]
    messages.insert(place, spoken("developer", "SYS2"))
    words = [message["content"] for message in messages]
    runs = sorted((words_in(said), words_in(told)) for said, told in said_and_told(name, tmp_path, messages))
    assert runs == [([said], words[: words.index(said)]) for said in ("SAY1", "SAY2")]


def test_later_system_message_keeps_its_role_where_the_template_has_a_place_for_it(tmp_path):
    messages = [spoken("system", "SYS1"), *chat("ASK1", "SAY1", "ASK2", "SAY2")["messages"]]
    messages.insert(3, spoken("system", "SYS2"))
    assert "<|SYSTEM_TOKEN|>SYS2" in said_and_told("cohere2", tmp_path, messages)[-1][1]


def test_field_that_the_template_reads_is_left_to_it_and_may_not_be_lost(tmp_path):
    messages = [spoken("user", "ASK1"), spoken("assistant", None, function_calls="f(a=1)")]
    ((said, _),) = said_and_told("olmo3_instruct", tmp_path, messages)
    assert said.startswith("<function_calls>f(a=1)</function_calls>")
    template = "{% for m in messages %}{{ m.tool_plan if m.tool_calls }}{{ m.content }}</s>{% endfor %}"
    with pytest.raises(InputError, match="leaves out the `tool_plan` of message 2"):
        said_and_told(template, tmp_path, [messages[0], spoken("assistant", "SAY1", tool_plan="Hm.")])


def trained_under(template, folder):
    chats = list(read_chats(storage_path(write_lines(folder / "a.jsonl", [chat("q", "one", "r", "two")]))))
    encoded = ChatEncoder(Tokenizer.of_bytes().with_chat_template(template)).encode(chats)
    return bytes(encoded.tokens[encoded.trained].tolist()).decode()


@pytest.mark.parametrize(
    ("turn", "trained"),
    [
        ("<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n", "two<|im_end|>\0one<|im_end|>\0"),
        ("{{ m.role }}: {{ m.content }}\n", " two\n\0 one\n\0"),
        ("[{{ m.role }}]{% generation %}{{ m.content + eos_token }}{% endgeneration %}", "one\0two\0"),
    ],
)
def test_plain_template_trains_no_header_and_an_end_token_after_each_answer(tmp_path, turn, trained):
    assert trained_under("{% for m in messages %}" + turn + "{% endfor %}", tmp_path) == trained


LOOP = "{% for a in range(99999) %}"


@pytest.mark.parametrize(
    ("start", "words"),
    [
        ("{% if %}", "fails: in line 1"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include '/etc/hostname' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        *(
            (costly, "far more than a chat needs")
            for costly in (
                "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
                "{% set n = namespace(s='ab') %}" + LOOP + "{% set n.s = n.s ~ n.s %}{% endfor %}",
                "{% set s %}" + LOOP + "x" * 9999 + "{% endfor %}{% endset %}",
                LOOP + "abcdef{% endfor %}",
                "{{ 'a' * 10 ** 11 }}",
                "{{ 9 ** (9 ** 9) }}",
                "{{ 'a' | center(99999999999) }}",
                "{{ 'a'.ljust(99999999999) }}",
                "{{ '%99999999999s' % 'a' }}",
                "{{ '{:>99999999999}'.format('a') }}",
                "{{ ('a' * 999999).replace('a', 'b' * 999999) }}",
            )
        ),
    ],
    ids=lambda value: value[:30],
)
def test_broken_or_endless_template_is_refused(tmp_path, start, words):
    with pytest.raises(InputError, match=f"{words}.*data.chat_template"):
        trained_under(start + "{{ messages[-1].content }}", tmp_path)
