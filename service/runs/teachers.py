"""Opens `train.teacher`, and refuses one that cannot teach the model."""

import contextlib
import math
from collections.abc import Container, Iterator
from dataclasses import replace

from everstep.service.runs.model_inputs import check_seq_len, open_model, shape_of
from everstep.service.spec.schema import JobSpec, ModelSpec, TrainSpec
from everstep.workers.contract.architecture import Architecture, Refusal, Technique
from everstep.workers.contract.config import ModelConfig
from everstep.workers.contract.errors import InputError
from everstep.workers.data.tokenizer import Tokenizer
from everstep.workers.data.tokenizer_files import find_files
from everstep.workers.models.pretrained import narrowed, parameter_box, parts_of
from everstep.workers.models.weight_files import fingerprinted, same_base

TEACHER = "train.teacher"
_OF_A_LAYOUT = (Technique.ZERO3, Technique.TP, Technique.PP, Technique.CP)


def teacher_spec(spec: JobSpec) -> ModelSpec | None:
    given = {"from": spec.train.teacher, "trust_remote_code": spec.model.trust_remote_code}
    return ModelSpec.model_validate(given) if spec.train.teacher else None


@contextlib.contextmanager
def about_teacher() -> Iterator[None]:
    """What opens a model speaks of model.from."""
    try:
        yield
    except InputError as error:
        text = str(error).removeprefix("model.from: ").partition(" Correct model.overrides")[0]
        raise InputError(f"{TEACHER}: {text}") from None


def open_teacher(spec: JobSpec, student: Architecture, tokenizer: Tokenizer) -> ModelConfig | None:
    if not (given := teacher_spec(spec)):
        return None
    with about_teacher():
        teacher = open_model(given)
        check_seq_len(teacher, spec.data.seq_len)
        own = (
            Tokenizer.load(teacher.source, teacher.settings, given.trust_remote_code)
            if find_files(teacher.source)
            else None
        )
    new_tokens = spec.model.new_tokens if isinstance(spec.model.new_tokens, list) else []
    _check_vocabulary(given.source, teacher.architecture, own, student, tokenizer, new_tokens)
    for name, shape in ((given.source, teacher.architecture), (spec.model.source, student)):
        if not shape.support.chunks_loss:
            raise InputError(
                f"{TEACHER} is set, but the logits of {name} cannot be computed in chunks, as distillation needs. "
                "Use a model of another family."
            )
    teacher = _with_vocab_size(teacher, student.vocab_size)
    return replace(teacher, architecture=_frozen(teacher.architecture))


def lasting_teacher(teacher: ModelConfig | None, of_parent: ModelConfig | None) -> ModelConfig | None:
    """With the digests of its files. A fork keeps the commit of its parent's teacher."""
    if teacher and of_parent and of_parent.source.revision and teacher.source.location == of_parent.source.location:
        return of_parent
    with about_teacher():
        return teacher and fingerprinted(teacher)


def same_teacher(spec: JobSpec, teacher: ModelConfig | None) -> ModelConfig | None:
    """Where it is now. It is refused if its weights have changed."""
    with about_teacher():
        return teacher and same_base(replace(teacher, source=replace(teacher.source, location=str(spec.train.teacher))))


def teacher_shape(spec: JobSpec) -> Architecture | None:
    """From its config alone."""
    if not (given := teacher_spec(spec)):
        return None
    with about_teacher():
        alone = {"given_model": given.model_copy(update={"init": "random"}), "train": TrainSpec()}
        return _frozen(shape_of(spec.model_copy(update=alone)))


def _frozen(shape: Architecture) -> Architecture:
    return replace(shape, weights=tuple(replace(found, is_trained=False) for found in shape.weights))


def within_teacher(student: Architecture, teacher: Architecture) -> Architecture:
    """The student, without the techniques that its teacher lacks, since they share a layout."""
    theirs = [one for one in teacher.support.refusals if one.technique in _OF_A_LAYOUT]
    if student.experts and teacher.experts and teacher.experts.count % student.experts.count:
        theirs.append(Refusal(Technique.EP, f"it has {teacher.experts.count} experts"))
    elif teacher.experts and (reason := teacher.support.refusal_of(Technique.EP)):
        theirs.append(Refusal(Technique.EP, reason))
    refusals = (*student.support.refusals, *(replace(one, reason=f"of its teacher, {one.reason}") for one in theirs))
    support = replace(student.support, refusals=refusals)
    return replace(student, support=support, tp_divisor=math.gcd(student.tp_divisor, teacher.tp_divisor))


def _check_vocabulary(
    name: str,
    teacher: Architecture,
    own: Tokenizer | None,
    student: Architecture,
    tokenizer: Tokenizer,
    new_tokens: Container[str],
) -> None:
    """Models of one family give their reserved tokens different names, and pad their embeddings differently."""
    if own:
        added, of_teacher = tokenizer.added_tokens(), own.added_tokens()
        meant = {number for number, text in added.items() if text in new_tokens or text in of_teacher.values()}
        reserved = (added.keys() & of_teacher.keys()) - meant
        theirs = {number: text for text, number in own.vocabulary.items()}
        pairs = sorted((number, text) for text, number in tokenizer.vocabulary.items() if number not in reserved)
        if other := next(((number, text) for number, text in pairs if theirs.get(number) != text), None):
            found = repr(theirs[other[0]]) if other[0] in theirs else "absent"
            raise InputError(
                f"{TEACHER} is {name}, which has another vocabulary: token {other[0]:,} is {other[1]!r} for the "
                f"model, and {found} for the teacher. Use a teacher with the same tokenizer."
            )
    is_padding = own and own.vocab_size <= student.vocab_size < teacher.vocab_size
    if teacher.vocab_size != student.vocab_size and not is_padding:
        raise InputError(
            f"{TEACHER} is {name}, which has another vocabulary: its vocab_size is {teacher.vocab_size:,}, and the "
            f"model's is {student.vocab_size:,}. Use a teacher with the same tokenizer."
        )


def _with_vocab_size(model: ModelConfig, size: int) -> ModelConfig:
    """Without the rows that only pad its embedding and its head."""
    shape = model.architecture
    if shape.vocab_size == size:
        return model
    tables = {found: parts for found, parts in parts_of(model).items() if found.name in (shape.embedding, shape.head)}
    cut = [narrowed(part, parameter_box(part).narrow(0, range(size))) for parts in tables.values() for part in parts]
    others = [part for part in model.stored_parts if part.parameter not in (shape.embedding, shape.head)]
    weights = (replace(one, shape=(size, *one.shape[1:])) if one in tables else one for one in shape.weights)
    shape = replace(shape, weights=tuple(weights), vocab_size=size)
    return replace(model, architecture=shape, stored_parts=(*others, *cut))
