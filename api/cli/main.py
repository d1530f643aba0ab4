"""The `everstep` command. Each command imports what it needs only when it runs, so that --help answers at once."""

import json
import sys

import typer

from everstep.api.cli import (
    access_commands,
    cluster_commands,
    disk_commands,
    file_commands,
    job_commands,
    node_commands,
    plan_command,
    simulate_command,
    steering_commands,
)
from everstep.workers.contract.errors import EverstepError, InputError
from everstep.workers.processes.terminal import escape_standard_streams

app = typer.Typer(
    help="Elastic, fault-tolerant training of language models.\n\n"
    "Exit status: 0 success, 1 the job or the check failed, 2 bad input.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for commands in (
    cluster_commands.app,
    job_commands.app,
    node_commands.app,
    steering_commands.app,
    file_commands.app,
    disk_commands.app,
    access_commands.app,
    plan_command.app,
    simulate_command.app,
):
    app.add_typer(commands)


def _check_given_once(arguments: list[str]) -> None:
    """The last would win, where someone may well mean all."""
    options = [argument.partition("=")[0] for argument in arguments]
    for option in ("--step", "--average"):
        if options.count(option) > 1:
            mean = " For the mean of several checkpoints, write --average 250,300."
            raise InputError(
                f"{option} is given more than once. Give it once." + mean * (arguments[0] in ("export", "download"))
            )


def main() -> None:
    escape_standard_streams()
    try:
        _check_given_once(sys.argv[1:])
        app(prog_name="everstep")
    except EverstepError as error:
        print("error: " + str(error).replace("\n", "\n       "), file=sys.stderr)
        if "--json" in sys.argv:
            print(json.dumps({"error": str(error)}))
        sys.exit(2 if isinstance(error, InputError) else 1)


if __name__ == "__main__":
    main()
