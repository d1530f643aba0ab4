"""Gets a node ready for a job before any trainer starts, and says why if it cannot be."""

from everstep.workers.contract.config import AnyConfig, CodeConfig
from everstep.workers.contract.errors import InputError
from everstep.workers.data.batches import prepare_data
from everstep.workers.models.pretrained import Pretrained, needs_base_weights
from everstep.workers.models.weight_files import check_same_base, open_adapter_file
from everstep.workers.own_code.workdir import local_workdir
from everstep.workers.records.run_record import read_any_record
from everstep.workers.state.checkpoints import list_checkpoints
from everstep.workers.storage.answers import version_of
from everstep.workers.storage.output import Output


def prepare_node(config: AnyConfig) -> None:
    output = Output(config.output)
    try:
        record = read_any_record(output)
    except OSError as error:
        raise InputError(f"output {config.output} cannot be read on this node: {error.strerror}.") from None
    if record is None or record.config.run_id != config.run_id:
        fix = "Give all nodes the same endpoint." if output.root.is_remote else "Use a folder that all nodes mount."
        raise InputError(f"output {config.output} is not shared with this node. {fix}")
    if isinstance(config, CodeConfig):
        local_workdir(config)
        return
    if config.transformers_version not in ("", here := version_of("transformers")):
        raise InputError(
            f"this node has transformers {here}, but the service read the job's model and data with "
            f"{config.transformers_version}. Install the same on all nodes; `everstep doctor` lists them."
        )
    prepare_data(config)
    if needs_base_weights(config.model) or (config.model.pretrained and not list_checkpoints(output)):
        Pretrained.open(config.model)
        check_same_base(config.model)
    if (adapter := config.model.adapter) and not list_checkpoints(output):
        open_adapter_file(adapter.place, adapter.sha256)
    if config.teacher and needs_base_weights(config.teacher):
        Pretrained.open(config.teacher)
        check_same_base(config.teacher)
