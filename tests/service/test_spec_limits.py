"""A spec past a limit is refused at once, and one at the limit is quick."""

import json

import pytest

from everstep.service.runs.validation import validate
from everstep.service.spec import documents
from everstep.service.spec.changes import with_change
from everstep.service.spec.data_sources import Entry
from everstep.service.spec.documents import dump_document, parse_document
from everstep.service.spec.loading import load_spec
from everstep.service.spec.schema import JobSpec
from everstep.workers.contract.errors import InputError
from everstep.workers.data.timetable import Timetable
from tests.support.specs import TINY, tiny_document, tiny_spec
from tests.support.steering import mixture, pretend_step, recorded, steerable_spec


def changes(count, settings):
    return [{"at_step": number + 2, "set": settings(number)} for number in range(count)]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"changes": changes(9000, lambda _: {"train.lr": 1e-4})}, "changes has 9,000 entries, and the limit is 1,000"),
        ({"changes": changes(9000, lambda _: {"data.train": mixture(a=1, b=2)})}, "100,000 values"),
        ({"data": {"train": [f"{n}.txt" for n in range(1001)]}}, "data.train has 1,001 entries, and the limit is"),
        ({"data": {"skip": [[n, n] for n in range(1, 10_002)]}}, "data.skip has 10,001 entries"),
        ({"train": {"global_batch_size": 1e9}}, "is 1,000,000,000, and the limit is 1,048,576. It counts rows"),
        ({"changes": changes(1, lambda _: {"train.global_batch_size": 4e6})}, "global_batch_size in changes is 4,000"),
        ({"data": {"seq_len": 1e9}}, "tokens in a step, and the limit is 268,435,456"),
        ({"resources": {"devices": {"min": 1e9}}}, "resources.devices asks for 1,000,000,000"),
        ({"resources": {"spares": 1e9}}, "resources.spares asks for"),
        ({"model": {"overrides": {"num_hidden_layers": 10**9}}}, "the limit is 1,024 layers"),
        ({"changes": changes(3, lambda n: {"data": [f"{n}-{m}.txt" for m in range(700)]})}, "2,101 different sources"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_spec_past_a_limit_is_refused_with_the_cause(tmp_path, fields, words):
    # With the comment it is YAML, which is the slower to read.
    (tmp_path / "job.yaml").write_text("# a job\n" + json.dumps(tiny_document(tmp_path, **fields)))
    with pytest.raises(InputError, match=words):
        load_spec(tmp_path / "job.yaml")


def test_reading_stops_at_the_limit_of_values(tmp_path):
    # A reader that went on would stumble on the last line.
    (tmp_path / "job.yaml").write_text("command:\n" + "- a\n" * 150_000 + "]\n")
    with pytest.raises(InputError, match="100,000 values"):
        load_spec(tmp_path / "job.yaml")


def test_update_and_config_are_held_to_the_limits_and_a_stored_spec_beyond_them_opens(tmp_path):
    spec = tiny_spec(tmp_path, train={"global_batch_size": 1 << 20}, data={"seq_len": 256})
    larger = with_change(spec, 5, {"train.global_batch_size": 10**9}, tmp_path)
    assert JobSpec.model_validate(larger.plain()) == larger
    with pytest.raises(InputError, match="the limit is 1,048,576"):
        validate(larger, ())
    (tmp_path / "tiny/config.json").write_text(json.dumps(TINY | {"num_hidden_layers": 10**9}))
    with pytest.raises(InputError, match=r"config\.json has num_hidden_layers of 1,000,000,000"):
        validate(spec, ())


@pytest.mark.parametrize("length", [{"steps": 2000}, {"steps": None, "epochs": 500}])
def test_thousand_changes_of_a_mixture_read_each_source_once_and_take_linear_time(tmp_path, monkeypatch, length):
    calls = []
    for owner, name in ((Entry, "listing"), (Timetable, "_segments_of")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, name=name, real=real: calls.append(name) or real(*given))
    ramp = changes(1000, lambda number: {"data.train": mixture(a=1000 - number, b=1 + number, c=500)})
    spec = steerable_spec(tmp_path, train=length, changes=ramp)
    validate(spec, ())
    assert calls.count("listing") <= 6
    assert len(recorded(spec).config.data.mixtures) == 1001
    pretend_step(spec, 1500)
    assert validate(spec, ()).resumes
    assert (calls.count("listing") < 30, calls.count("_segments_of") < 10_000) == (True, True)


def test_long_yaml_is_read_as_short_yaml_is(monkeypatch):
    text = dump_document({"changes": changes(1000, lambda _: {"train.lr": "RATE"})}).replace("RATE", "3e-4")
    text += "name: 1.10\nenv: &env {A: on, B: 010}\nother: {<<: *env, é: [1:30, ~]}\n"
    quick = parse_document(text, "it")
    with pytest.raises(InputError, match=r"line 3005 is not valid YAML or JSON: name is given twice"):
        parse_document(text + "name: again\n", "it")
    monkeypatch.setattr(documents, "_LONG_CHARACTERS", len(text))
    assert quick == parse_document(text, "it")
    assert (quick["name"], quick["changes"][0]["set"]) == ("1.10", {"train.lr": 3e-4})
