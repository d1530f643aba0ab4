"""The chart, as Helm renders it."""

import json
import subprocess

import yaml

from tests.support.programs import program
from tests.support.specs import ROOT, merged

CHART = ROOT / "deploy/helm/everstep"
EXAMPLES = sorted((CHART / "examples").glob("*.yaml"))
NAMESPACE = "training"
_REQUIRED = {"image": {"repository": "everstep"}}


class HelmError(Exception):
    pass


def helm(*arguments, values=None):
    command = [program("helm"), *map(str, arguments), "--values", "-"]
    done = subprocess.run(command, input=json.dumps(merged(_REQUIRED, values or {})), capture_output=True, text=True)
    if done.returncode:
        raise HelmError(done.stdout + done.stderr)
    return done.stdout


def example(name):
    return yaml.safe_load((CHART / f"examples/{name}.yaml").read_text())


def render(values, release="everstep", namespace=NAMESPACE):
    """Its objects, by kind and name."""
    text = helm("template", release, CHART, "--namespace", namespace, values=values)
    objects = [found for found in yaml.load_all(text, yaml.CSafeLoader) if found]
    by_name = {(found["kind"], found["metadata"]["name"]): found for found in objects}
    assert len(by_name) == len(objects)
    return by_name
