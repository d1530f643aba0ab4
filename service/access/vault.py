"""Users' secrets. The database holds them sealed, under a key that it does not hold."""

import base64
import hashlib
import re
from collections.abc import Collection

from cryptography.fernet import Fernet, InvalidToken

from everstep.service.domain.job_state import NotFoundError
from everstep.service.store.accounts import Accounts
from everstep.workers.contract.errors import InputError

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_SHORTEST, _LONGEST = 4, 32_768


class Vault:
    def __init__(self, accounts: Accounts, key: str) -> None:
        self._accounts = accounts
        self._seal = Fernet(base64.urlsafe_b64encode(hashlib.sha256(key.encode(errors="surrogateescape")).digest()))

    def names(self, user: str) -> dict[str, float]:
        """With the time at which each was set."""
        return {name: secret.updated_at for name, secret in self._accounts.secrets_of(user).items()}

    def put(self, user: str, name: str, value: str) -> None:
        check_secret_names([name])
        if not _SHORTEST <= len(value.strip()) <= len(value) <= _LONGEST or "\0" in value:
            raise InputError(f"the value of {name} must have {_SHORTEST} to {_LONGEST:,} characters, and no NUL.")
        self._accounts.put_secret(user, name, self._seal.encrypt(value.encode(errors="surrogateescape")).decode())

    def remove(self, user: str, name: str) -> None:
        check_secret_names([name])
        if not self._accounts.remove_secret(user, name):
            raise NotFoundError(f"{user} has no secret {name}. `everstep secret list` shows the names.")

    def values(self, user: str, names: Collection[str]) -> dict[str, str]:
        stored = self._accounts.secrets_of(user) if names else {}
        values = {}
        for name in names:
            if name not in stored:
                raise InputError(
                    f"secrets names {name}, which {user} has not stored. Run `everstep secret set {name}`."
                )
            try:
                values[name] = self._seal.decrypt(stored[name].sealed).decode(errors="surrogateescape")
            except InvalidToken:
                raise InputError(
                    f"secrets names {name}, which was stored under another key. Set it again, or give every service "
                    "the same EVERSTEP_SECRET_KEY."
                ) from None
        return values


def check_secret_names(names: Collection[str]) -> None:
    # The wrong name is not shown, as it is often a value.
    if not all(map(_NAME.fullmatch, names)):
        raise InputError("secrets are named like environment variables, such as HF_TOKEN. Give no value with the name.")
