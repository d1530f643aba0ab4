"""Gets a node ready for a job before any trainer starts, and says why if it cannot be."""

import os
from collections.abc import Mapping

from everstep.workers.contract.config import RunConfig
from everstep.workers.contract.errors import InputError
from everstep.workers.data.token_cache import tokens_of_run
from everstep.workers.models.first_weights import open_pretrained
from everstep.workers.state.checkpoints import list_checkpoints
from everstep.workers.storage.output import Output

_CREDENTIALS = ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "EVERSTEP_TOKEN", "EVERSTEP_DB")


def prepare_node(config: RunConfig) -> None:
    output = Output(config.output)
    record = output.read_record()
    if record is None or record.config.run_id != config.run_id:
        raise InputError(f"output {config.output} is not shared with this node. Use a folder that all nodes mount.")
    tokens_of_run(config)
    if config.model.pretrained and not list_checkpoints(output):
        open_pretrained(config.model.source, config.model.architecture)


def trainer_environment(job_environment: Mapping[str, str]) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _CREDENTIALS}
    # A thread pool does not survive a fork, and neither does CUDA once its ordinary check has run.
    fork_safe = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    return inherited | dict(job_environment) | fork_safe
