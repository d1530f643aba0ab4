"""Reading a spec, and refusing a bad one with the field, the cause and the fix."""

import json
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from everstep.service.planner.hardware import cpu_node
from everstep.service.runs.validation import validate
from everstep.service.spec.documents import parse_document
from everstep.service.spec.loading import load_spec, parse_spec
from everstep.workers.contract.errors import InputError
from tests.support.specs import write_spec

SMALLEST = "name: tutor\nmodel: Org/Name\ndata: corpus.txt\n"
EVERY_DEFAULT = """
name: tutor
output: runs/tutor
priority: 0
env: {}
secrets: []
fork_from: null
model: {from: Org/Name, revision: main, init: pretrained, overrides: {}, tokenizer: null, lora: null}
data:
  {train: corpus.txt, eval: null, format: auto, chat_template: null, seq_len: 1024, pack: true, too_long: cut, skip: []}
train:
  {steps: null, epochs: null, global_batch_size: 32, micro_batch_size: auto, precision: auto, seed: 0, lr: auto,
   schedule: cosine, warmup_steps: auto, decay_steps: auto, min_lr: auto, betas: [0.9, 0.95], eps: 1.0e-8,
   weight_decay: 0.1, clip_grad_norm: 1.0, eval_every_steps: auto, deterministic: false}
changes: []
parallel: {tp: auto, pp: auto, cp: auto, ep: auto, zero: auto, schedule: auto, recompute: auto, offload: none}
resources: {devices: auto, gpu: null, labels: {}, spot: allow, spares: 0}
checkpoint: {every_steps: auto, keep: 3, keep_every_steps: null}
health: {hang_timeout: auto, verify_every_steps: auto, on_spike: alert, on_non_finite: fail}
"""


@pytest.fixture
def load(tmp_path):
    def load(content=SMALLEST, *settings):
        (tmp_path / "job.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_spec(tmp_path / "job.yaml", settings)

    return load


def refused(words):
    return pytest.raises(InputError, match=".*".join(map(re.escape, words.split(" ... "))))


def test_spec_with_every_default_written_out_equals_the_smallest(load):
    assert load(EVERY_DEFAULT) == load(SMALLEST) == load(SMALLEST + "train:\nparallel:\nenv:\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [SMALLEST, json.dumps(yaml.safe_load(SMALLEST), indent="\t")], ids=["yaml", "json"])
def test_spec_saved_on_windows_reads_the_same(load, text, encoding):
    assert load(text.replace("\n", "\r\n").encode(encoding)) == load()


@pytest.mark.parametrize(
    ("field", "typed", "value"),
    [
        ("lr", "3e-4", 3e-4),
        ("lr", "3E-4", 3e-4),
        ("lr", "'3e-4'", 3e-4),
        ("lr", ".5", 0.5),
        ("steps", "010", 10),
        ("steps", "10_000", 10_000),
        ("steps", "1e3", 1000),
    ],
)
def test_numbers_are_read_as_people_write_them(load, field, typed, value):
    assert getattr(load(f"{SMALLEST}train:\n  {field}: {typed}").train, field) == value
    assert getattr(load(SMALLEST, f"train.{field}={typed}").train, field) == value


@pytest.mark.parametrize("typed", ["1.10", "0123456", "12e3456", "on", "2024-01-02"])
def test_text_that_looks_like_a_number_is_kept_to_the_letter(load, typed):
    in_file = load(f"name: {typed}\nmodel: {{from: Org/Name, revision: {typed}}}\ndata: {typed}\nenv: {{A: {typed}}}")
    assert (in_file.name, in_file.model.revision, in_file.env) == (typed, typed, {"A": typed})
    assert in_file.data.train.endswith(f"/{typed}")
    assert in_file == load(SMALLEST, *(f"{field}={typed}" for field in ("name", "model.revision", "data", "env.A")))


def test_anchors_and_merges_work(load):
    spec = load(f"{SMALLEST}train: {{<<: {{steps: &n 7, seed: 1}}, seed: 2}}\nenv: {{N: *n}}")
    assert (spec.train.steps, spec.train.seed, spec.env) == (7, 2, {"N": "7"})


def test_set_keeps_the_rest_of_a_section(load, tmp_path):
    settings = ["model.init=random", "model=Org/Other", "data.seq_len=8", "data.train=*.txt", "env.A=b=c #d"]
    spec = load(SMALLEST, *settings, "resources.devices={min: 2, max: 4}", "model.overrides.rms_norm_eps=1e-5")
    assert (spec.model.source, spec.model.init, spec.model.overrides) == ("Org/Other", "random", {"rms_norm_eps": 1e-5})
    assert (spec.data.train, spec.data.seq_len) == (f"{tmp_path}/*.txt", 8)
    assert (spec.env, spec.resources.devices.max) == ({"A": "b=c #d"}, 4)


def test_relative_paths_start_at_the_spec_and_a_folder_wins_over_a_hub_id(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    assert (load().output, load().model.source) == (f"{tmp_path}/runs/tutor", "Org/Name")
    (tmp_path / "Org/Name").mkdir(parents=True)
    spec = load(SMALLEST, "model.tokenizer=../words", "output=~/out")
    assert (spec.model.source, spec.data.train) == (f"{tmp_path}/Org/Name", f"{tmp_path}/corpus.txt")
    assert (spec.model.tokenizer, spec.output) == (f"{tmp_path.parent}/words", "/home/someone/out")


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("trian.lr=1", "trian is not a field ... Did you mean train?"),
        ("train.stesp=1", "train.stesp is not a field ... Did you mean train.steps?"),
        ("train.learning_rate=1", "In place of learning_rate, use train.lr."),
        ("train.seq-len=1", "Did you mean data.seq_len?"),
        ("tp=2", "Did you mean parallel.tp?"),
        ("resources.devices.mx=2", "resources.devices.mx is not a field ... Did you mean resources.devices.max?"),
        ("checkpoint.zzz=1", "Remove it, or use one of every_steps, keep"),
        ("train.steps=many", "train.steps cannot be many. Make it a whole number of at least 1"),
        ("train.steps=true", "train.steps cannot be true"),
        ("train.steps=1.5", "train.steps cannot be 1.5"),
        ("train.epochs=1e300", "train.epochs cannot be ... up to"),
        ("train.lr=-1", "train.lr cannot be -1. Make it a number of at least 0 or auto"),
        ("train.lr=NaN", "train.lr cannot be NaN"),
        ("train.lr=", "train.lr cannot be null ... or leave it out"),
        ("train.betas=[0.9]", "train.betas cannot be [0.9]. Make it a list of 2"),
        ("train.schedule=cos", "train.schedule cannot be cos. Make it cosine or constant"),
        ("model.init=' random'", 'model.init cannot be " random". Make it pretrained or random'),
        ("train=5", "train cannot be 5. Make it a mapping with steps"),
        ("resources.devices=-1", "resources.devices cannot be -1 ... or a mapping with min, max or auto"),
        ("resources.devices.min=0", "resources.devices.min cannot be 0"),
        ("resources.devices={min: 3, max: 2}", "resources.devices has min 3 above max 2"),
        ("env.A=[1]", "env.A cannot be [1]. Make it text"),
        ('env={"A=B": c}', "env has 'A=B'"),
        ("name=../up", "name cannot be ../up. ... Use up to 100 letters"),
        ("output=", 'output cannot be "". Make it text that is not empty'),
        pytest.param("output=" + "a/" * 2047, "output is longer than 4,096 characters", id="long-once-absolute"),
        ("model={init: random}", "model.from is missing. Add it"),
        ("train={steps: 1, epochs: 1}", "train.steps and train.epochs are both set"),
        ("train.micro_batch_size=33", "train.micro_batch_size is 33, more than train.global_batch_size"),
        ("train.lr", "--set train.lr has no field and value"),
    ],
)
def test_bad_field_is_refused_with_cause_and_fix(load, setting, words):
    with refused(words):
        load(SMALLEST, setting)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("# nothing\n", "job.yaml is empty"),
        ("- a\n", "is not a mapping of fields"),
        (SMALLEST + "train.lr: 1", "train.lr is written with a dot ... Put lr under train"),
        (SMALLEST + "name: other", "line 4 ... name is given twice"),
        ('{"name": "a", "name": "b"}', "name is given twice"),
        (SMALLEST + "train:\n\tlr: 1", "Line 5 has a tab"),
        (SMALLEST.replace(" ", "\xa0", 1), "Line 1 has a no-break space"),
        ('// mine\n{\n"name": "a",\n"data": "b"}', "line 1 is not valid JSON"),
        ('{\n"name": "a"\n"data": "b"}', "line 3 is not valid JSON"),
        ("name: café".encode("cp1252"), "is not UTF-8 text"),
        ("a: !!python/name:os.getcwd", "is not valid YAML"),
        ("a: !!binary YQ==", "has a value of type bytes"),
        *((f"a: !!{value}", "not valid YAML") for value in ("bool x", "int [1]", "timestamp x", "map [a]", "float ''")),
        ("a: &a [*a]", "stands for over"),
        pytest.param("[" * 5000, "is not valid YAML", id="deep"),
        pytest.param(" " * (2**20 + 1), "is larger than", id="large"),
    ],
)
def test_bad_file_is_refused_with_cause_and_fix(load, content, words):
    with refused(words):
        load(content)


DEFAULTS = yaml.safe_load(EVERY_DEFAULT)
PLACES = [(None, name) for name in DEFAULTS]
PLACES += [(section, name) for section, fields in DEFAULTS.items() if isinstance(fields, dict) for name in fields]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


@given(st.sampled_from(PLACES), VALUES)
def test_any_value_in_any_field_is_taken_or_refused_by_name(tmp_path_factory, place, value):
    (section, name), document = place, json.loads(json.dumps(DEFAULTS))
    (document[section] if section else document)[name] = value
    try:
        parse_spec(parse_document(json.dumps(document), "job"), tmp_path_factory.getbasetemp())
    except InputError as error:
        message = str(error)
    else:
        return
    assert name in message


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("data=absent.txt", "data.train is ... absent.txt, which does not exist. Correct the path"),
        ("data=blank.txt", "data.train is ... which is empty"),
        ("data=sample:other", "no such sample. Use sample:python-stdlib"),
        ("model=absent", "model.from: ... absent does not exist. Give a folder"),
        ("model=.", "model.from: ... has no config.json"),
        ("model.revision=v2", "model.revision is v2, but model.from is a folder"),
        ("model.init=pretrained", "has no model.safetensors ... set model.init to random"),
        ("model.tokenizer=null", "model.tokenizer: ... has no tokenizer.json ... set model.tokenizer to bytes"),
        ("model.overrides.vocab_size=100", "model.tokenizer has 256 tokens, but the model's vocab_size is 100"),
        ("model.overrides.num_layers=2", "Did you mean num_hidden_layers?"),
        ("model.overrides.num_hidden_layers='2'", 'num_hidden_layers is "2", but must be a whole number'),
        ("model.overrides.num_key_value_heads=3", "num_key_value_heads 3 does not divide num_attention_heads 4"),
        ("model.overrides.rms_norm_eps=NaN", "rms_norm_eps is NaN"),
        ("parallel.tp=3", "parallel.tp is 3, but tiny has 4 attention heads, which 3 does not divide.\nUse 1 or 2"),
        ("parallel.tp=4", "has 2 key-value heads, which 4 does not divide"),
        ("parallel.tp=4 model.overrides.num_key_value_heads=4", "must fit in one node ... 2 devices.\nUse 1 or 2"),
        ("parallel.pp=6", "parallel.pp is 6, but tiny has only 5 layers"),
        ("parallel.tp=2 resources.devices=3", "resources.devices is 3 ... needs a multiple of 2"),
        ("train.min_lr=1", "train.min_lr is 1, above train.lr"),
        ("output=blank.txt/run", "blank.txt is not a folder. Choose another output"),
        *(
            pytest.param(f"{field}={'x' * 300}", field, id=f"too-long-a-name-for-{field}")
            for field in ("output", "model.from", "model.tokenizer", "data.train")
        ),
    ],
)
def test_spec_that_cannot_run_is_refused_with_cause_and_fix(tmp_path, settings, words):
    (tmp_path / "blank.txt").write_text(" \n")
    spec = load_spec(write_spec(tmp_path), settings.split())
    with refused(words):
        validate(spec, [cpu_node("a", "127.0.0.1", 2, 1 << 34)])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("config.json", "{", "config.json is not valid JSON"),
        ("config.json", "[]", "config.json must hold a JSON object"),
        ("model.safetensors", "version https://git-lfs", "model.from: ... model.safetensors"),
        ("model.safetensors.index.json", '{"weight_map": [1]}', "has no weight_map"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "part-1"}}', "lacks part-1"),
    ],
)
def test_damaged_model_folder_is_refused_by_file(tmp_path, name, content, words):
    spec = load_spec(write_spec(tmp_path, model={"init": "pretrained"}))
    (tmp_path / "tiny" / name).write_text(content)
    with refused(words):
        validate(spec, ())
