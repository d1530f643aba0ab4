import re
import subprocess
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.specs import ROOT


def with_requirements(name):
    yield (installed := distribution(name))
    for requirement in map(Requirement, installed.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            yield from with_requirements(requirement.name)


def python_with_only(folder, *names):
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for installed in (each for name in names for each in with_requirements(name)):
        for entry in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (packages / entry).exists():
                (packages / entry).symlink_to(installed.locate_file(entry))
    return folder / "bin/python"


@pytest.mark.slow
@pytest.mark.long
def test_the_gpu_benchmark_needs_only_torch_and_transformers(tmp_path):
    python = python_with_only(tmp_path, "torch", "transformers")
    assert subprocess.run([python, "-c", "import ray"], capture_output=True).returncode == 1
    command = ["make", "bench-gpu", "OPTIONS=--tiny-on-cpu", f"PYTHON={python}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    measured = re.findall(r"(\w+): [\d,]+ tokens/s, .* MFU [\d.]+%", result.stdout)
    assert measured == ["bare", "protected", "deterministic", "compiled"]
    assert int(re.search(r"training again after .* from step (\d+)", result.stdout)[1]) > 1
