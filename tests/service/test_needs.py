import pytest

from everstep.service.disk.needs import inputs_of
from everstep.service.spec.schema import JobSpec


@pytest.mark.parametrize("place", ["/runs/base/model", "s3://runs/base/model", "gs://runs/base/model"])
def test_place_in_a_command_is_an_input_whatever_its_store(tmp_path, place):
    places = {"workdir": str(tmp_path), "output": str(tmp_path / "out")}
    spec = JobSpec.model_validate({"name": "a", "command": ["python", "train.py", f"--model={place}"], **places})
    assert inputs_of(spec) == [str(tmp_path), place]
