"""Tells whether a user has edited a job's script. A workdir also holds data and results, so most of it is no sign."""

import hashlib
import itertools
import json
import posixpath
import re
from collections.abc import Mapping

from everstep.workers.contract.config import CodeConfig
from everstep.workers.storage.paths import storage_path

_CODE_AND_SETTINGS = (".py", ".sh", ".yaml", ".yml", ".toml")


def digest_of_script(config: CodeConfig, environment: Mapping[str, str]) -> str:
    """Of the environment, the files that the command names, and the Python files beside those. May raise OSError."""
    words = re.split(r"[\s=]+", " ".join(config.command))
    named = {word for word in words if word.endswith(_CODE_AND_SETTINGS)}
    named |= {f"{word.replace('.', '/')}.py" for before, word in itertools.pairwise(words) if before == "-m"}
    workdir, contents = storage_path(config.workdir), {}
    for name in {"", *map(posixpath.dirname, named)}:
        folder = storage_path(name) if name.startswith("/") else workdir / name if name else workdir
        for file in folder.names():
            is_code = file.endswith(".py") or posixpath.join(name, file) in named
            if is_code and (folder / file).status():
                contents[posixpath.join(name, file)] = hashlib.sha256((folder / file).read_bytes()).hexdigest()
    return hashlib.sha256(json.dumps([contents, dict(environment)], sort_keys=True).encode()).hexdigest()
