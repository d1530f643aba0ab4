"""Commands that need no service and no cluster."""

import contextlib
import dataclasses
import enum
import functools
import json
from pathlib import Path
from typing import Annotated

import typer

from everstep.api.cli.options import (
    AsJson,
    Average,
    CheckpointStep,
    DevicesPerNode,
    Dtype,
    ExportedStep,
    Nodes,
    OutputFolder,
    Settings,
    SpecFile,
    parse_step,
    print_export,
)
from everstep.workers.contract.config import Names, Precision
from everstep.workers.contract.errors import InputError

app = typer.Typer()
data = typer.Typer(help="Look at a job's data.", no_args_is_help=True)
checkpoint = typer.Typer(help="Look at a run's checkpoints.", no_args_is_help=True)
app.add_typer(data, name="data")
app.add_typer(checkpoint, name="checkpoint")


@app.command()
def validate(
    job: SpecFile,
    nodes: Nodes = None,
    devices_per_node: DevicesPerNode = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Check the spec, model, a sample of the data, and the layout.

    With --nodes or --devices-per-node, the layout is also planned as `run` would on this machine.
    """
    from everstep.service.cluster.machine import divide_machine
    from everstep.service.planner.search import plan
    from everstep.service.runs import validation
    from everstep.service.runs.waits import is_in_output, open_waits
    from everstep.service.spec.loading import load_spec
    from everstep.workers.storage.output import Output
    from everstep.workers.storage.output_lock import check_not_in_use

    spec = load_spec(job, settings or ())
    local_nodes = divide_machine(nodes, devices_per_node) if nodes or devices_per_node else []
    check_not_in_use(Output(str(spec.output)))
    awaited = dict.fromkeys(wait.output for wait in open_waits(spec) if not is_in_output(wait))
    checked = validation.validate_new(spec, local_nodes, awaited)
    unknown = (f"It waits for the job in {output}, which only the service can check." for output in awaited)
    checked = dataclasses.replace(checked, notes=(*checked.notes, *unknown))
    layout = plan(checked.demand, local_nodes).layout if local_nodes else None
    parameters = checked.parameters
    if as_json:
        facts = {"name": spec.name, "parameters": parameters, "output": spec.output, "resumes": checked.resumes}
        print(
            json.dumps(
                {
                    "valid": True,
                    **facts,
                    "layout": dataclasses.asdict(layout) if layout else None,
                    "notes": checked.notes,
                }
            )
        )
        return
    what = f"{parameters:,} parameters, and data in {checked.data_files:,} file(s)"
    what = f"its code runs in {spec.workdir}" if spec.brings_code else what if parameters else "its inputs are to come"
    print(f"{spec.name} is valid: {what}.")
    print(f"It {'resumes the run' if checked.resumes else 'starts a new run'} in {spec.output}.")
    if layout:
        print(f"Layout: {layout}, with a micro-batch of {layout.micro_batch_size}.")
    for note in checked.notes:
        print(note)


@data.command("show")
def show_data(
    job: SpecFile,
    step: Annotated[int, typer.Option(min=1, help="The first step to show.")] = 1,
    steps: Annotated[int, typer.Option(min=1, help="How many steps.")] = 1,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Show the exact global batches of some steps."""
    from everstep.api.cli.batch_display import print_batches, progress_printer
    from everstep.service.runs.resolving import resolve
    from everstep.service.spec.loading import load_spec
    from everstep.workers.data.parts import Tokenising

    if (spec := load_spec(job, settings or ())).brings_code:
        raise InputError(f"{job} brings its own code, so it has no data that Everstep could show.")
    resolved = resolve(spec, (), Tokenising(on_progress=progress_printer()))
    last, total = step + steps - 1, resolved.config.train.steps
    if last > total:
        raise InputError(f"--step and --steps reach step {last}, but the job has {total} steps. Ask for earlier ones.")
    print_batches(resolved, range(step, last + 1), as_json)


@checkpoint.command("list")
def list_checkpoints(output: OutputFolder, as_json: AsJson = False) -> None:
    """List the checkpoints that a resume may use."""
    from everstep.api.cli.checkpoint_report import report

    report(output, step=None, read_everything=False, as_json=as_json)


@checkpoint.command()
def verify(output: OutputFolder, step: CheckpointStep = None, as_json: AsJson = False) -> None:
    """Read every byte of every checkpoint. Exit 1 on damage."""
    from everstep.api.cli.checkpoint_report import report

    raise typer.Exit(0 if report(output, step, read_everything=True, as_json=as_json) else 1)


class Format(enum.StrEnum):
    HUGGING_FACE = "hf"
    DCP = "dcp"


@app.command()
def export(
    output: OutputFolder,
    destination: Annotated[
        str, typer.Argument(metavar="DEST", help="A new or empty folder, the URL of one, or hf://Org/Name on the hub.")
    ],
    step: ExportedStep = None,
    average: Average = None,
    dtype: Dtype = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Only a LoRA's adapter, with the tokenizer.")] = False,
    form: Annotated[
        Format, typer.Option("--format", help="dcp is torch.distributed.checkpoint, with AdamW's state and the step.")
    ] = Format.HUGGING_FACE,
    names: Annotated[Names | None, typer.Option(help="Of the parameters, with dcp.  [default: transformers]")] = None,
    is_public: Annotated[bool, typer.Option("--public", help="Make a new repository on the hub public.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write a checkpoint, by default the newest, as a Hugging Face folder or a DCP checkpoint."""
    from everstep.service.runs.dcp import export_dcp
    from everstep.service.runs.exporting import chosen_checkpoints
    from everstep.service.runs.model_card import model_card
    from everstep.workers.models.adapter_notes import notes_on_adapter
    from everstep.workers.models.export import REPLACED, export_adapter, export_model, parse_dtype, require_lora
    from everstep.workers.records.run_record import require_record
    from everstep.workers.state.checkpoints import find_checkpoint
    from everstep.workers.state.pins import holding
    from everstep.workers.storage.hub_uploads import repository_named, uploading
    from everstep.workers.storage.locations import canonical
    from everstep.workers.storage.output import Output
    from everstep.workers.storage.paths import absolute_location, lasting_location, storage_path
    from everstep.workers.storage.store_errors import StoreError

    precision = parse_dtype(dtype)
    if form is Format.DCP and (average is not None or precision not in (None, Precision.FP32)):
        option = "--dtype" if average is None else "--average"
        raise InputError(
            f"{option} is given, but --format dcp writes one step's state in fp32, to go on from. Remove one."
        )
    if adapter and (average is not None or precision not in (None, Precision.FP32) or form is Format.DCP):
        option = "--format" if form is Format.DCP else "--dtype" if average is None else "--average"
        raise InputError(f"{option} is given, but --adapter writes one step's adapter in fp32, for PEFT. Remove one.")
    if names and form is not Format.DCP:
        raise InputError("--names is given, but only a DCP checkpoint has a choice of names. Add --format dcp.")
    if (repository := repository_named(destination)) and form is Format.DCP:
        raise InputError("--format is dcp, but the hub takes a Hugging Face folder. Remove it, or give a folder.")
    if is_public and not repository:
        raise InputError("--public is given, but DEST is not on the hub. Remove it, or give hf://Org/Name.")
    run = Output(absolute_location("OUTPUT", output))
    place = f"hf://{repository}" if repository else canonical(lasting_location("DEST", destination))
    try:
        config = (record := require_record(run)).config
        *earlier, found = chosen_checkpoints(run, parse_step(step), average, functools.partial(find_checkpoint, run))
    except OSError as error:
        raise InputError(f"OUTPUT {run.root} cannot be read: {error.strerror}.") from None
    try:
        with contextlib.ExitStack() as stack:
            if adapter:
                require_lora(config)  # before a repository is made
            if repository:
                card = model_card(record, [one.step for one in (*earlier, found)], repository, adapter)
                message = f"Upload step {found.step}" if average is None else f"Upload the mean of steps {average}"
                folder = storage_path(stack.enter_context(uploading(repository, is_public, message, REPLACED)))
            else:
                folder = storage_path(place)
            if (folder.files() or folder.status()) if folder.is_remote else folder.names():
                raise InputError(f"DEST {folder} is not empty. Give a new or empty folder.")
            for held in (*earlier, found):
                stack.enter_context(holding(run, held))
            if form is Format.DCP:
                export_dcp(config, found, folder, names or Names.TRANSFORMERS)
            elif adapter:
                export_adapter(config, found, folder)
            else:
                export_model(config, found, folder, precision, earlier)
            if repository:
                (folder / "README.md").overwrite(card.encode())
            notes = notes_on_adapter(folder)
    except StoreError as error:  # of either side, and it names which
        raise InputError(f"the export failed at {error}.") from None
    except OSError as error:
        raise InputError(f"DEST {place} cannot be written: {error.strerror}. Choose another.") from None
    print_export(found.step, average, place, notes, as_json)


@app.command("import")
def import_(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="The other tool's file.", readable=False)],
    processes: Annotated[
        int | None, typer.Option(min=1, help="How many processes it ran on, which its batch size depends on.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Turn a DeepSpeed, Accelerate or Axolotl file into a spec.

    The spec, or the part of one that the file holds, is printed with each setting that could not be carried over.
    """
    from everstep.service.importers.importing import import_config

    imported = import_config(config, processes)
    if as_json:
        print(json.dumps(dataclasses.asdict(imported)))
    else:
        print(imported.as_yaml(), end="")
