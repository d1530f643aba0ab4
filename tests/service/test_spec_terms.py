"""Other trainers' terms in a spec: each is refused with its counterpart, or with the word that there is none."""

import re

import pytest

from everstep.service.spec.explain import all_fields
from everstep.service.spec.loading import load_spec, parse_spec
from everstep.service.spec.terms import all_terms, plain_name, terms_by_name
from everstep.workers.contract.errors import InputError
from tests.support.specs import merged

SMALLEST = {"name": "tutor", "model": {"from": "Org/Name"}, "data": {"train": "corpus.txt"}}


def nested(path, value=1):
    name, _, rest = path.partition(".")
    return {name: nested(rest, value) if rest else value}


def refusal(call, *arguments):
    with pytest.raises(InputError) as caught:
        call(*arguments)
    return str(caught.value)


@pytest.fixture(params=["file", "dotted key", "--set", "changes"])
def answer(request, tmp_path):
    """The error for a field, by each of the ways in which a user can write one."""

    def answer(path):
        if request.param == "--set":
            (tmp_path / "job.yaml").write_text("name: tutor\nmodel: Org/Name\ndata: corpus.txt\n")
            return refusal(load_spec, tmp_path / "job.yaml", [f"{path}=1"])
        written = {
            "file": nested(path),
            "dotted key": {path: 1},
            "changes": {"changes": [{"at_step": 5, "set": {path: 1}}]},
        }
        return refusal(parse_spec, merged(SMALLEST, written[request.param]), tmp_path)

    return answer


def test_every_field_that_the_table_names_exists():
    named = {field for term in all_terms() for field in term.fields}
    in_notes = {field for term in all_terms() for field in re.findall(r"\b(?:train|data|model)\.\w+", term.note)}
    assert "train.lr" in named
    assert (named | in_notes) - all_fields().keys() == set()


def test_each_name_belongs_to_one_row_and_a_row_without_fields_says_why():
    for term in all_terms():
        assert term.fields or term.note, term.topic
        assert term.names.keys() <= {"TRL", "Axolotl", "FSDP", "DeepSpeed", "Megatron"}
        for name in (name for names in (*term.names.values(), term.also) for name in names):
            assert terms_by_name()[plain_name(name)] is term, name


@pytest.mark.parametrize("section", ["", "model.", "train.", "parallel."])
def test_every_term_is_answered_from_its_row_in_any_section(section, tmp_path):
    fields = all_fields()
    for name, term in terms_by_name().items():
        if section + name.partition(".")[0] not in fields:
            message = refusal(parse_spec, merged(SMALLEST, nested(section + name)), tmp_path)
            expected = term.fields or ["has no counterpart"]
            assert any(words in message.partition("of the spec.")[2] for words in expected), message


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("train.gradient_accumulation_steps", "use train.global_batch_size. Set it to micro-batch size x"),
        ("gradient_accumulation_step", "In place of gradient_accumulation_steps, use train.global_batch_size."),
        ("model.load_in_4bit", "use model.lora.quantize. Set it to nf4"),
        ("model.rope_theta", "use data.seq_len and model.overrides."),
        ("train.eval_strategy", "use train.eval_every_steps."),
        ("train.save_strategy", "use checkpoint.every_steps."),
        ("train.per_device_eval_batch_size", "use train.micro_batch_size. Evaluation uses it too."),
        ("train.train_samples", "use train.tokens. Set it to the samples x data.seq_len."),
        ("model.lora.r", "use model.lora.rank"),
        ("parallel.tensor-model-parallel-size", "use parallel.tp."),
        ("zero_optimization.stage", "use parallel.zero."),
        ("zero_optimization.offload_optimizer.device", "use parallel.offload."),
        ("fsdp_config.fsdp_activation_checkpointing", "use parallel.recompute."),
        ("optimizer.params.lr", "use train.lr."),
        ("optimizer.type", "use train.optimizer."),
        ("neftune_noise_alpha", "has no counterpart"),
    ],
)
def test_term_is_refused_with_its_counterpart_and_no_guess(answer, path, words):
    assert words in answer(path)
    assert "Did you mean" not in answer(path)


@pytest.mark.parametrize(
    ("path", "meant"),
    [
        ("train.global_batchsize", "train.global_batch_size"),
        ("train.epoch", "train.epochs"),
        ("trian.learning_rate", "train"),
        ("steps", "train.steps"),
        ("model.seq_len", "data.seq_len"),
    ],
)
def test_slip_or_wrong_section_gets_the_field_that_was_meant(answer, path, meant):
    assert f"Did you mean {meant}?" in answer(path)


@pytest.mark.parametrize("path", ["train.eval_batch_size", "train.max_lr", "train.patience_steps", "parallel.sp"])
def test_name_that_only_resembles_a_field_gets_no_guess(answer, path):
    assert "Remove it, or use one of" in answer(path)


@pytest.mark.parametrize("path", ["train.seed", "env.learning_rate", "model.overrides.rope_theta"])
def test_real_field_in_changes_is_not_taken_for_a_term(path, tmp_path):
    document = SMALLEST | {"changes": [{"at_step": 5, "set": {path: 1}}]}
    assert f"{path} cannot be changed within a run" in refusal(parse_spec, document, tmp_path)
