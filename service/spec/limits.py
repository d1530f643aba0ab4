"""The limits that span a spec's fields. They are not in the schema, so that a stored spec beyond them still opens."""

from collections.abc import Mapping
from typing import Any

from everstep.service.spec.changes import all_entries
from everstep.service.spec.data_sources import distinct
from everstep.service.spec.schema import DeviceRange, JobSpec
from everstep.workers.contract.errors import InputError

MAX_BATCH_ROWS = 1 << 20
MAX_BATCH_TOKENS = 1 << 28  # a lone trainer holds 24 bytes for each
MAX_SOURCES = 2000
MAX_DEVICES = 1 << 20
MAX_LAYERS = 1024
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


def check_limits(spec: JobSpec) -> None:
    devices = spec.resources.devices
    fewest = devices.min if isinstance(devices, DeviceRange) else 0 if devices == "auto" else devices
    for field, count in (("resources.devices", fewest), ("resources.spares", spec.resources.spares)):
        if count > MAX_DEVICES:
            raise InputError(f"{field} asks for {count:,}, and the limit is {MAX_DEVICES:,}. Lower it.")
    if spec.brings_code:
        return
    rows, seq_len = spec.largest_batch_size, spec.data.seq_len
    field = "train.global_batch_size" + " in changes" * (rows > spec.train.global_batch_size)
    if rows > MAX_BATCH_ROWS:
        raise InputError(f"{field} is {rows:,}, and the limit is {MAX_BATCH_ROWS:,}. It counts rows, and not tokens.")
    if rows * seq_len > MAX_BATCH_TOKENS:
        raise InputError(
            f"{field} of {rows:,} and data.seq_len of {seq_len:,} make {rows * seq_len:,} tokens in a step, and the "
            f"limit is {MAX_BATCH_TOKENS:,}. Lower one: the batch size counts rows, and not tokens."
        )
    check_layers(spec.model.overrides, "model.overrides")
    if (sources := len(distinct(all_entries(spec)))) > MAX_SOURCES:
        raise InputError(
            f"data and changes name {sources:,} different sources, and the limit is {MAX_SOURCES:,}. "
            "Name folders or globs in place of single files."
        )


def check_layers(settings: Mapping[str, Any], field: str) -> None:
    """Before a model of that many is built."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            check_layers(value, field)
        elif key in _LAYER_COUNTS and isinstance(value, int | float) and value > MAX_LAYERS:
            raise InputError(f"{field} has {key} of {value:,}, and the limit is {MAX_LAYERS:,} layers. Lower it.")
