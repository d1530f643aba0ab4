"""Whether a user may run a spec."""

import os
import re

from everstep.service.domain.users import ForbiddenError, Role, Roots, User
from everstep.service.runs.demand import device_range
from everstep.service.runs.inputs import data_locations, model_locations, read_locations
from everstep.service.spec.milestones import about_milestone_job, milestone_spec
from everstep.service.spec.schema import JobSpec
from everstep.service.trackers.settings import needs_code_right
from everstep.workers.contract.launch import Login
from everstep.workers.storage.locations import is_within

# Many other variables make a process load code, or read or write a file of the caller's choice.
_HARMLESS_VARIABLES = re.compile(
    r"NCCL_(DEBUG|DEBUG_SUBSYS|ALGO|PROTO|BUFFSIZE|(MIN|MAX)_NCHANNELS|[A-Z0-9_]+_(DISABLE|ENABLE))"
    r"|CUDA_(DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING)|PYTORCH_(CUDA_)?ALLOC_CONF|TORCH_(DISTRIBUTED_DEBUG|CPP_LOG_LEVEL)"
)
_HARMLESS_SECRETS = re.compile(r"(\w+_)?(TOKEN|KEY|KEY_ID|SECRET|PASSWORD)")
_ASK = "Ask an admin for `everstep user set {} {}`."


def check_permit(spec: JobSpec, user: User, roots: Roots) -> None:
    """Before anything is read, so that no answer tells of a file that the user may not see.

    `check_read_files` follows, once the files exist.
    """
    user.require(Role.USER, "run a job")
    _check_limits(spec, user)
    _check_has_wandb_login(spec, user)
    _check_named_places(spec, user, roots)


def check_milestone_permit(spec: JobSpec, user: User, roots: Roots) -> None:
    if spec.milestone_job:
        with about_milestone_job():
            check_permit(milestone_spec(spec), user, roots)


def check_reach(spec: JobSpec, user: User, roots: Roots) -> None:
    _check_named_places(spec, user, roots)
    check_read_files(spec, user, roots)


def _check_named_places(spec: JobSpec, user: User, roots: Roots) -> None:
    if not user.may_run_code:
        _check_brings_no_code(spec, user)
    check_output(str(spec.output), user, roots)
    for wait in spec.wait_for:
        roots.check(user, "wait_for", wait.output)
    if spec.evaluates:
        roots.check(user, "evaluates.output", spec.evaluates.output)
    if spec.brings_code:
        roots.check(user, "workdir", str(spec.workdir))
        return
    if spec.fork_from:
        _check_run("fork_from.output", spec.fork_from.output, user, roots, to_write=False)
    for field, location in (*data_locations(spec), *model_locations(spec)):
        roots.check(user, field, location)


def check_read_files(spec: JobSpec, user: User, roots: Roots) -> None:
    """A glob, or a link within an allowed folder, may lead anywhere."""
    for location in () if spec.brings_code or roots.are_open_to(user) else read_locations(spec):
        if not roots.allows(user, location):  # not named, or a glob would list what is closed
            raise ForbiddenError(
                f"data or model leads, by a link or a glob, outside the roots where {user.name}'s jobs may "
                "read. Name only files under them."
            )


def check_output(output: str, user: User, roots: Roots) -> None:
    _check_run("output", output, user, roots, to_write=True)


def _check_run(field: str, output: str, user: User, roots: Roots, to_write: bool) -> None:
    roots.check(user, field, output, to_write)
    if not roots.are_open_to(user) and is_within(output, roots.uploads_folder(user)):
        raise ForbiddenError(f"{field} is among the uploads, where a run's files could be made up. Use a job's output.")
    for folder, folders, files in () if roots.are_open_to(user) else os.walk(output):
        for path in (os.path.join(folder, name) for name in (*folders, *files)):
            if os.path.islink(path):
                roots.check(user, f"a link in {field}", path, to_write)


def _check_limits(spec: JobSpec, user: User) -> None:
    if user.max_priority is not None and spec.priority > user.max_priority:
        advice = _ASK.format(user.name, f"--max-priority {spec.priority}")
        raise ForbiddenError(f"priority is {spec.priority}, and {user.name}'s highest is {user.max_priority}. {advice}")
    fewest = 0 if spec.resources.devices == 0 else device_range(spec).min
    if user.max_devices is not None and fewest > user.max_devices:
        advice = _ASK.format(user.name, f"--max-devices {fewest}")
        raise ForbiddenError(
            f"resources.devices needs {fewest}, and {user.name}'s quota is {user.max_devices}. {advice}"
        )


def _check_has_wandb_login(spec: JobSpec, user: User) -> None:
    """MLflow and the hub may need none."""
    is_online = spec.tracking.wandb and "offline" not in (spec.tracking.wandb.mode, spec.env.get("WANDB_MODE"))
    has_own = {*spec.env, *spec.secrets} & {"WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"}
    if is_online and not has_own and Login.WANDB in user.withheld_logins:
        raise ForbiddenError(
            f"tracking.wandb needs a login, and the service's own is not shared with {user.name}. Run `everstep secret "
            "set WANDB_API_KEY`, and list that name in the job's `secrets`."
        )


def _check_brings_no_code(spec: JobSpec, user: User) -> None:
    named = [field for field in ("command", "ray_train") if getattr(spec, field)] + needs_code_right(spec.tracking)
    named += ["model.trust_remote_code"] * bool(spec.given_model and spec.model.trust_remote_code)
    named += ["fork_from.format: dcp, whose metadata is a pickle,"] * bool(spec.fork_from and spec.fork_from.is_dcp)
    named += [f"env.{name}" for name in spec.env if not _HARMLESS_VARIABLES.fullmatch(name)]
    named += [f"the secret {name}" for name in spec.secrets if not _HARMLESS_SECRETS.fullmatch(name)]
    if named:
        raise ForbiddenError(
            f"{named[0]} could make a trainer run other code, and {user.name} may not run code. "
            + _ASK.format(user.name, "--allow-code")
        )
