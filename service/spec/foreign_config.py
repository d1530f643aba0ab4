"""Asks transformers, in a process of its own, about a model that the native decoder does not cover."""

import dataclasses
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from everstep.workers.agent.environment import without_credentials
from everstep.workers.contract.architecture import Architecture
from everstep.workers.contract.codec import from_plain
from everstep.workers.contract.config import ModelSource
from everstep.workers.contract.errors import InputError
from everstep.workers.storage import hub_access
from everstep.workers.storage.locations import is_url

_PATIENCE_SECONDS = 180
_MAX_LAYERS = 4096


def describe_foreign(
    settings: Mapping[str, Any], overrides: Mapping[str, Any], code_source: ModelSource | None
) -> Architecture:
    if settings.get("quantization_config"):
        raise InputError("model.from: config.json has quantization_config, which is not supported. Use whole weights.")
    if code_source and is_url(code_source.location):
        raise InputError("model.trust_remote_code needs model.from to be a folder or a hub id. Copy the model to one.")
    for key, value in settings.items():
        if "layer" in key and type(value) is int and value > _MAX_LAYERS:
            raise InputError(f"model.from: {key} is {value}, and may be {_MAX_LAYERS:,} at most. Correct it.")
    source = dataclasses.asdict(code_source) if code_source else None
    question = json.dumps({"settings": settings, "overrides": list(overrides), "code_source": source})
    return _ask(question) if code_source else _ask_once(question)  # a model's own code may have been edited


def _ask(question: str) -> Architecture:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.json")
        command = [sys.executable, "-P", "-m", "everstep.workers.models.describe", str(answer)]
        environment = without_credentials(os.environ) | {"CUDA_VISIBLE_DEVICES": ""}
        if token := hub_access.access()["token"]:
            environment |= hub_access.environment_for(token) | {"HF_TOKEN": token}
        try:
            ended = subprocess.run(
                command, input=question, env=environment, capture_output=True, text=True, timeout=_PATIENCE_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise InputError(
                f"model.from: transformers did not build it in {_PATIENCE_SECONDS} s. Check its sizes."
            ) from None
        if not answer.exists():
            raise InputError(f"model.from: transformers ended while it built the model: {ended.stderr[-500:].strip()}")
        found = json.loads(answer.read_bytes())
    if "problem" in found:
        raise InputError(found["problem"])
    return from_plain(Architecture, found["architecture"])


_ask_once = functools.lru_cache(64)(_ask)
