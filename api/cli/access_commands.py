"""Commands for a service's tokens, users and secrets."""

import contextlib
import getpass
import json
import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from everstep.api.cli.options import AsJson, connect, print_listing
from everstep.service.domain.users import Role
from everstep.workers.contract.errors import InputError
from everstep.workers.contract.launch import Login

if TYPE_CHECKING:
    from everstep.api.answers import User

app = typer.Typer()
token = typer.Typer(help="Give users tokens, and take them back.", no_args_is_help=True)
user = typer.Typer(help="See and change users' rights.", no_args_is_help=True)
secret = typer.Typer(help="Keep values, such as HF_TOKEN, for your jobs.", no_args_is_help=True)
for name, commands in (("token", token), ("user", user), ("secret", secret)):
    app.add_typer(commands, name=name)

UserName = Annotated[str, typer.Argument(metavar="USER")]
SecretName = Annotated[str, typer.Argument(metavar="NAME")]
RoleOption = Annotated[Role | None, typer.Option(case_sensitive=False, help="[default: user]")]
MaxDevices = Annotated[str | None, typer.Option(metavar="N", help="Over all of the user's jobs.  [default: unlimited]")]
MaxPriority = Annotated[str | None, typer.Option(metavar="N", help="A number, or unlimited.  [default: 0]")]
MaxUploads = Annotated[
    str | None, typer.Option(metavar="N", help="Over all of the user's uploads.  [default: unlimited]")
]
AllowCode = Annotated[
    bool | None,
    typer.Option("--allow-code/--deny-code", help="Trust the user to run any code on the nodes.", show_default=False),
]
AllowLogs = Annotated[
    bool | None,
    typer.Option(
        "--allow-logs/--deny-logs", help="Show the user all jobs' logs, rows and tracebacks.", show_default=False
    ),
]
ShareLogins = Annotated[
    str | None,
    typer.Option(
        metavar="NAMES",
        help=f"The service's logins that the user's jobs may use, from {','.join(Login)}.  [default: none]",
    ),
]


@token.command("create")
def create_token(
    name: UserName,
    role: RoleOption = None,
    max_devices: MaxDevices = None,
    max_priority: MaxPriority = None,
    max_uploads_gb: MaxUploads = None,
    allow_code: AllowCode = None,
    allow_logs: AllowLogs = None,
    share_logins: ShareLogins = None,
    as_json: AsJson = False,
) -> None:
    """Print a new token, which is never shown again.

    The user is added if need be. Rights belong to the user, and those that are not given stay as they are.
    """
    made = connect().create_token(
        name,
        **_rights(role, max_devices, max_priority, allow_code, allow_logs, share_logins),
        **_upload_quota(max_uploads_gb),
    )
    print(f"Token {made['id']} is for {_in_words(made['user'])}.", file=sys.stderr)
    print(json.dumps(made) if as_json else made["token"])


@token.command("list")
def list_tokens(as_json: AsJson = False) -> None:
    """List your tokens or, for an admin, all."""
    found = connect().tokens()
    rows = ((one["id"], one["user"], _date(one["created_at"])) for one in found)
    print_listing(found, as_json, ("id", "user", "created"), rows)


@token.command()
def revoke(token_id: Annotated[str, typer.Argument(metavar="TOKEN_ID")], as_json: AsJson = False) -> None:
    """End a token, and the logins made with it. The user's jobs go on."""
    revoked = connect().revoke_token(token_id)
    print(json.dumps(revoked) if as_json else f"Token {revoked['id']} of {revoked['user']} is revoked.")


@user.command("list")
def list_users(as_json: AsJson = False) -> None:
    """List the users and their rights."""
    found = connect().users()
    rows = (
        (
            one["name"],
            one["role"],
            _shown(one["max_devices"]),
            _shown(one["max_priority"]),
            "yes" if one["may_run_code"] else "no",
            "all" if one["may_read_logs"] or one["role"] == "admin" else "own",
            _logins(one),
        )
        for one in found
    )
    print_listing(
        found, as_json, ("name", "role", "max devices", "max priority", "own code", "logs", "shared logins"), rows
    )


@user.command("set")
def change_user(
    name: UserName,
    role: RoleOption = None,
    max_devices: MaxDevices = None,
    max_priority: MaxPriority = None,
    max_uploads_gb: MaxUploads = None,
    allow_code: AllowCode = None,
    allow_logs: AllowLogs = None,
    share_logins: ShareLogins = None,
    as_json: AsJson = False,
) -> None:
    """Change the rights that are given."""
    changed = connect().change_user(
        name,
        **_rights(role, max_devices, max_priority, allow_code, allow_logs, share_logins),
        **_upload_quota(max_uploads_gb),
    )
    print(json.dumps(changed) if as_json else f"The rights are now those of {_in_words(changed)}.")


@secret.command("set", context_settings={"allow_extra_args": True})
def set_secret(context: typer.Context, name: SecretName, as_json: AsJson = False) -> None:
    """Store the value that is typed, or piped in."""
    if context.args or "=" in name:
        raise InputError(
            "a value on the command line stays in the shell's history. Give only NAME, and type or pipe it in."
        )
    try:
        value = getpass.getpass(f"{name}: ") if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"the value of {name} is not UTF-8 text. Encode it, as with base64.") from None
    connect().set_secret(name, value.rstrip("\r\n"))
    print(json.dumps({"name": name}) if as_json else f"{name} is stored. A job gets it with `secrets: [{name}]`.")


@secret.command("list")
def list_secrets(as_json: AsJson = False) -> None:
    """List the names of your secrets."""
    found = connect().secrets()
    print_listing(found, as_json, ("name", "set"), ((one["name"], _date(one["updated_at"])) for one in found))


@secret.command("remove")
def remove_secret(name: SecretName, as_json: AsJson = False) -> None:
    """Forget a secret. A job that names it fails when it next starts."""
    connect().remove_secret(name)
    print(json.dumps({"name": name}) if as_json else f"{name} is removed.")


def _rights(
    role: Role | None,
    max_devices: str | None,
    max_priority: str | None,
    allow_code: bool | None,
    allow_logs: bool | None,
    share_logins: str | None,
) -> Any:
    rights: dict[str, Any] = {"role": role, "may_run_code": allow_code, "may_read_logs": allow_logs}
    if share_logins is not None:
        rights["shared_logins"] = [name for name in share_logins.lower().replace(",", " ").split() if name != "none"]
        if not set(rights["shared_logins"]) <= set(Login):
            raise InputError(f"--share-logins is {share_logins}. Give some of {','.join(Login)}, or none.")
    rights = {name: value for name, value in rights.items() if value is not None}
    for name, typed in (("max_devices", max_devices), ("max_priority", max_priority)):
        try:
            rights |= {} if typed is None else {name: None if typed.lower() == "unlimited" else int(typed)}
        except ValueError:
            raise InputError(f"--{name.replace('_', '-')} is {typed}. Give a whole number, or unlimited.") from None
    return rights


def _upload_quota(gigabytes: str | None) -> Any:
    if gigabytes is None or gigabytes.lower() == "unlimited":
        return {} if gigabytes is None else {"max_upload_bytes": None}
    with contextlib.suppress(ValueError):
        if 0 <= float(gigabytes) <= 1e9:
            return {"max_upload_bytes": round(float(gigabytes) * 1e9)}
    raise InputError(f"--max-uploads-gb is {gigabytes}. Give a number from 0 to 1e9, or unlimited.")


def _in_words(whom: "User") -> str:
    limits = f"devices {_shown(whom['max_devices'])}, priority {_shown(whom['max_priority'])}"
    limits += "" if whom["max_upload_bytes"] is None else f", uploads {whom['max_upload_bytes'] / 1e9:g} GB"
    grants = [f"{'may' if whom['may_run_code'] else 'may not'} run code"]
    grants += ["may read all logs"] * whom["may_read_logs"]
    grants += [f"shared logins: {_logins(whom)}"] * bool(whom["shared_logins"])
    return f"{whom['name']} ({whom['role']}; at most: {limits}; {'; '.join(grants)})"


def _logins(whom: "User") -> str:
    return "all" if whom["role"] == "admin" else ",".join(whom["shared_logins"]) or "none"


def _shown(limit: int | None) -> str:
    return "unlimited" if limit is None else str(limit)


def _date(unix_seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(unix_seconds))
