"""The admin's bearer token, the key to the secrets, and the folder where the local user's service keeps its files."""

import contextlib
import os
import secrets
from pathlib import Path

from everstep.workers.contract.errors import InputError
from everstep.workers.storage.files import create_file


def home_folder() -> Path:
    default = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "everstep"
    return Path(os.environ.get("EVERSTEP_HOME") or default).absolute()


def make_home_folder() -> Path:
    try:
        home_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{home_folder()} cannot be made ({error.strerror}). Set EVERSTEP_HOME to a folder.") from None
    return home_folder()


def find_token() -> str | None:
    token = _find("EVERSTEP_TOKEN", "token")
    if token and not (token.isascii() and token.isprintable()):
        stored = home_folder() / "token"
        raise InputError(f"the token (EVERSTEP_TOKEN, or else {stored}) cannot go in a header. Use one line of ASCII.")
    return token


def ensure_token() -> str:
    return find_token() or _ensure("EVERSTEP_TOKEN", "token")


def where_token_is() -> str:
    return "EVERSTEP_TOKEN" if os.environ.get("EVERSTEP_TOKEN") else str(home_folder() / "token")


def ensure_secret_key() -> str:
    return _ensure("EVERSTEP_SECRET_KEY", "secret-key")


def _find(variable: str, file_name: str) -> str | None:
    stored = home_folder() / file_name
    try:
        return os.environ.get(variable, "").strip() or stored.read_text(errors="replace").strip()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InputError(f"{stored} cannot be read ({error.strerror}). Set {variable}.") from None


def _ensure(variable: str, file_name: str) -> str:
    if _find(variable, file_name) is None:
        with contextlib.suppress(FileExistsError):
            create_file(make_home_folder() / file_name, secrets.token_urlsafe(32).encode(), mode=0o600)
    if found := _find(variable, file_name):
        return found
    raise InputError(f"{home_folder() / file_name} is empty. Remove it, or set {variable}.")
