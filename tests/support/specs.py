"""Small jobs. The model's sizes are awkward on purpose: 2 and 3 divide neither vocabulary, MLP nor layers."""

import dataclasses
import functools
import json
import time
from pathlib import Path

import pytest
import yaml

from everstep.service.runs.resolving import record_run, resolve
from everstep.service.spec.loading import parse_spec
from everstep.workers.contract.architecture import Architecture
from everstep.workers.contract.codec import from_plain
from everstep.workers.models import asking
from everstep.workers.storage.paths import storage_path

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the folder of outside data, ../shared, is absent")

TINY = {
    "model_type": "llama",
    "vocab_size": 331,
    "hidden_size": 32,
    "intermediate_size": 67,
    "num_hidden_layers": 5,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "tie_word_embeddings": True,
}


def architecture(**changes):
    return architecture_of(TINY | changes)


def architecture_of(settings):
    """Each family is probed once, and each size is described in this process."""
    from everstep.workers.models.describe import describe

    return from_plain(Architecture, describe(settings, None, False, _support(settings["model_type"]))["architecture"])


@functools.cache
def _support(family):
    settings = TINY if family == "llama" else {"model_type": family}
    return dataclasses.asdict(asking.describe(settings, {}, None, is_pretrained=False).architecture.support)


def merged(base, changes):
    result = dict(base)
    for key, value in changes.items():
        both_mappings = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_mappings else value
    return result


def tiny_document(folder, **changes):
    model = folder / "tiny"
    model.mkdir(parents=True, exist_ok=True)
    (model / "config.json").write_text(json.dumps(TINY))
    document = {
        "name": "tiny",
        "output": str(folder / "out"),
        "model": {"from": str(model), "init": "random", "tokenizer": "bytes"},
        "data": {"train": "sample:python-stdlib", "seq_len": 32},
        "train": {"steps": 20, "global_batch_size": 8, "lr": 1e-3, "warmup_steps": 3},
    }
    return merged(document, changes)


def tiny_spec(folder, **changes):
    return parse_spec(tiny_document(folder, **changes), folder)


def write_spec(folder, **changes):
    document = tiny_document(folder, **changes)
    (folder / "job.yaml").write_text(yaml.safe_dump(document))
    return folder / "job.yaml"


def start_run(spec):
    """Makes the output folder as the service does, and gives the run's configuration."""
    resolved = resolve(spec, ())
    storage_path(spec.output).make_folder(parents=True)
    record_run(spec, resolved)
    return resolved.config


def wait_for(condition, what, seconds=150):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.02)
    return result
