import json

import huggingface_hub
import pytest

from everstep.service.runs.inputs import read_locations
from everstep.workers.contract.config import ModelSource
from everstep.workers.contract.errors import InputError
from everstep.workers.models import weight_files
from everstep.workers.storage import hub, hub_access
from everstep.workers.storage.locations import canonical, is_within
from tests.support.specs import tiny_spec


@pytest.mark.parametrize("url", ["s3://b/a/c", "S3://b//a/./c/", "s3a://b/a/x/../c", "s3://b/../../a/c"])
def test_a_url_has_one_spelling(url):
    assert canonical(url) == "s3://b/a/c"


def test_within_goes_by_whole_segments_and_follows_links(tmp_path):
    inside = ["s3://b/a", "s3://b/a/c", "s3a://b/x/../a/c"]
    outside = ["s3://b/ab", "s3://b/a/../c", "s3://bb/a", "gs://b/a", "s3://b", "/b/a"]
    assert [url for url in inside + outside if is_within(url, "s3://b/a/")] == inside
    (tmp_path / "link").symlink_to(tmp_path.parent)
    assert not is_within(f"{tmp_path}/link/other", str(tmp_path))
    assert is_within(f"file://{tmp_path}/new", str(tmp_path))
    assert is_within(str(tmp_path), "/")


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s3://me:hunter2@bucket/run", "password"),
        ("s3://bucket/run?signature=hunter2", "query"),
        ("simplecache::s3://me:hunter2@bucket/run", "chain"),
        ("zip://run::s3://bucket/hunter2", "chain"),
        ("memory://run", "only one process"),
        ("s3:///run", "not the URL of a store"),
        ("file://host/run", "names the host"),
    ],
)
def test_unfit_url_is_refused_and_its_secret_not_repeated(tmp_path, url, words):
    with pytest.raises(InputError, match=f"^output .*{words}") as caught:
        tiny_spec(tmp_path, output=url)
    assert "hunter2" not in str(caught.value)


def test_spec_holds_urls_in_their_normal_form_and_file_urls_as_paths(tmp_path):
    spec = tiny_spec(tmp_path, output="S3A://b/run/", data={"train": "file:///data/*.txt"})
    assert (spec.output, spec.data.train) == ("s3://b/run", "/data/*.txt")


@pytest.mark.parametrize("name", ["../other.safetensors", "/etc/hostname", "a/../../b", "", "a\0"])
def test_index_cannot_lead_out_of_the_model(tmp_path, name):
    (tmp_path / weight_files.INDEX).write_text(json.dumps({"weight_map": {"weight": name}}))
    with pytest.raises(InputError, match="outside the model's folder"):
        weight_files.open_files(ModelSource(str(tmp_path)))


def test_read_locations_are_the_files_that_the_job_opens(tmp_path):
    assert read_locations(tiny_spec(tmp_path)) == [f"{tmp_path}/tiny/config.json"]
    assert read_locations(tiny_spec(tmp_path, model={"from": "Org/Name", "init": "pretrained"})) == []
    for name in ("a.txt", "b.csv", "tiny/one.safetensors", "tiny/unused.safetensors", "tiny/tokenizer.json"):
        (tmp_path / name).touch()
    (tmp_path / "tiny" / weight_files.INDEX).write_text('{"weight_map": {"weight": "one.safetensors"}}')
    spec = tiny_spec(tmp_path, model={"init": "pretrained", "tokenizer": None}, data={"train": "*.txt"})
    names = ["a.txt", "tiny/config.json", f"tiny/{weight_files.INDEX}", "tiny/one.safetensors", "tiny/tokenizer.json"]
    assert set(read_locations(spec)) == {f"{tmp_path}/{name}" for name in names}


def test_hub_token_is_used_only_within_its_block(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, token, **__: f"/{token}")
    source = ModelSource("Org/Name", "main")
    with hub_access.using_token("mine"):
        assert hub.find_file(source, "config.json").name == "mine"
    assert hub.find_file(source, "config.json").name == "None"
