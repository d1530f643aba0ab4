"""Everstep as it is installed, away from the checkout."""

import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.support.specs import ROOT, write_spec
from tests.support.system import Command, Run

pytestmark = pytest.mark.slow


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True, capture_output=True)
    (built,) = folder.glob("*.whl")
    return built


def git_url(_):
    return f"git+{ROOT.as_uri()}"


def test_wheel_claims_one_name_and_holds_all_the_source_and_the_dashboard(tmp_path):
    names = set(zipfile.ZipFile(wheel(tmp_path)).namelist())
    assert {name.split("/")[0].split("-")[0] for name in names} == {"everstep"}
    dashboard = {f"everstep/{path.relative_to(ROOT)}" for path in (ROOT / "api/dashboard/static").rglob("*.*")}
    source = {
        f"everstep/{path.relative_to(ROOT)}"
        for top in ("api", "service", "workers")
        for path in (ROOT / top).rglob("*.py")
    }
    assert set() < dashboard < dashboard | source <= names


# The chart's rehearsal trains from a wheel too.
@pytest.mark.parametrize("source", [pytest.param(wheel, marks=pytest.mark.long), git_url])
def test_installed_package_trains_a_job(tmp_path, source):
    environment = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    python = environment / "bin/python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source(tmp_path)]
    subprocess.run(install, check=True, capture_output=True)
    # The dependencies are borrowed, to save minutes. The checkout is linked by a .pth file, and is not.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = subprocess.check_output(
        [python, "-c", "import everstep; print(*everstep.__path__)"], cwd=tmp_path, text=True
    )
    assert where.strip() == str(packages / "everstep")

    spec = write_spec(tmp_path)
    with Command(tmp_path, "run", spec, "--nodes", 2, program=[environment / "bin/everstep"]) as command:
        assert command.wait() == 0
        assert not command.processes()
    assert (Run(tmp_path / "out").output.model / "model.safetensors").exists()


def test_editable_install_needs_no_make_and_puts_a_plain_folder_on_the_path(tmp_path):
    checkout, environment = tmp_path / "checkout", tmp_path / "venv"
    subprocess.run(["git", "clone", "--quiet", ROOT, checkout], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    python = environment / "bin/python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--editable", checkout]
    subprocess.run(install, check=True, capture_output=True)
    program = "import os, everstep.workers.contract.layout as found; print(os.path.realpath(found.__file__))"
    where = subprocess.check_output([python, "-c", program], cwd=tmp_path, text=True)
    assert where.strip() == str(checkout / "workers/contract/layout.py")
    # Editors follow a folder in a .pth file, and no import hook.
    assert [file.read_text().strip() for file in environment.glob("lib/*/*/*.pth")] == [str(checkout / "src")]
