"""The folder in which a job's own code runs."""

import hashlib
import os
from pathlib import Path

from filelock import FileLock

from everstep.workers.contract.config import CodeConfig
from everstep.workers.contract.errors import InputError
from everstep.workers.storage.files import cache_folder
from everstep.workers.storage.paths import copy_files, storage_path


def local_workdir(config: CodeConfig) -> Path:
    """One in a store is copied to the node, once for each run."""
    source = storage_path(config.workdir)
    if not source.is_remote:
        if not os.path.isdir(config.workdir):
            raise InputError(f"workdir {config.workdir} is not on this node. Use a folder that all nodes mount.")
        return Path(config.workdir)
    folder = cached_workdir(config)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with storage_path(folder).replacing_folder() as copy:
                copy_files(source, copy)
    return folder


def cached_workdir(config: CodeConfig) -> Path:
    name = f"{config.run_id} {storage_path(config.workdir)}"
    return cache_folder() / "code" / hashlib.sha256(name.encode()).hexdigest()[:32]
