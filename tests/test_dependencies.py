import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

from tests.support.specs import ROOT


def imported_modules():
    for path in (path for room in ("api", "service", "workers") for path in (ROOT / room).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield path.name, node.module


def normal(name):
    return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")


def test_every_imported_library_is_a_declared_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (name for extra, names in project["optional-dependencies"].items() if extra != "dev" for name in names)
    declared = set(map(normal, [*project["dependencies"], *extras]))
    libraries = {module.split(".")[0] for _, module in imported_modules()} - sys.stdlib_module_names - {"everstep"}
    distributions = packages_distributions()
    assert {name for name in libraries if not declared & set(map(normal, distributions[name]))} == set()


def test_private_modules_of_torch_and_ray_are_used_only_by_the_files_for_that():
    private = {file for file, module in imported_modules() if re.match(r"(torch|ray)\b.*\._", module)}
    assert private == {"ray_private.py", "torch_private.py"}
    uses = re.compile(r"\btorch(\.\w+)*\._[a-z]")
    files = (path for room in ("api", "service", "workers") for path in (ROOT / room).rglob("*.py"))
    assert {path.name for path in files if uses.search(re.sub('".*"', "", path.read_text()))} == {"torch_private.py"}


def test_no_command_imports_ray_before_it_has_set_the_environment_that_ray_reads_then():
    modules = ", ".join(f"everstep.api.cli.{path.stem}" for path in (ROOT / "api/cli").glob("[a-z]*.py"))
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'ray' not in sys.modules"], check=True)
