"""Tells who a token or a browser's cookie belongs to, and keeps the list of users."""

import dataclasses
import hmac
import re
import secrets
from collections.abc import Mapping
from typing import Any

from everstep.service.domain.job_state import NotFoundError
from everstep.service.domain.users import ADMIN, Role, User
from everstep.service.store.accounts import Accounts, Token
from everstep.service.store.tables import digest
from everstep.workers.contract.errors import InputError

LOGIN_SECONDS = 7 * 86400
_USER_NAME = re.compile(r"[a-z0-9][a-z0-9_.@-]{0,63}")  # it names a folder


class Gate:
    def __init__(self, accounts: Accounts, admin_token: str) -> None:
        self._accounts = accounts
        self._admin_token = admin_token

    def user_with_token(self, token: str) -> User | None:
        if hmac.compare_digest(digest(token), digest(self._admin_token)):
            return ADMIN
        return self._accounts.user_with_token(digest(token))

    def user_with_cookie(self, cookie: str) -> User | None:
        token_sha256 = self._accounts.token_of_login(digest(cookie))
        if token_sha256 == digest(cookie + self._admin_token):
            return ADMIN
        return self._accounts.user_with_token(token_sha256) if token_sha256 else None

    def log_in(self, token: str) -> str:
        """Gives the cookie."""
        cookie = secrets.token_urlsafe(32)
        # A person may have chosen the admin's token, so the database must not allow guessing at it.
        token_sha256 = digest(cookie + token if self.user_with_token(token) is ADMIN else token)
        self._accounts.add_login(digest(cookie), token_sha256, LOGIN_SECONDS)
        return cookie

    def log_out(self, cookie: str) -> None:
        self._accounts.remove_login(digest(cookie))

    def users(self, caller: User) -> list[User]:
        caller.require(Role.ADMIN, "list the users")
        return self._accounts.users()

    def change_user(self, caller: User, name: str, rights: Mapping[str, Any]) -> User:
        caller.require(Role.ADMIN, "change a user")
        self._user(name)
        return self._put_user(name, rights)

    def create_token(self, caller: User, name: str, rights: Mapping[str, Any]) -> tuple[Token, str, User]:
        """Adds the user if need be. This is the one time that the token can be seen."""
        caller.require(Role.ADMIN, "create a token")
        user, token = self._put_user(name, rights), f"evs_{secrets.token_urlsafe(32)}"
        return self._accounts.add_token(name, digest(token)), token, user

    def tokens(self, caller: User) -> list[Token]:
        return [token for token in self._accounts.tokens() if caller.is_admin or token.user == caller.name]

    def revoke_token(self, caller: User, token_id: str) -> Token:
        token = next((token for token in self.tokens(caller) if token.id == token_id), None)
        if token is None:  # not echoed: people give the token itself here
            raise NotFoundError(
                "there is no token of that id that you may revoke. `everstep token list` shows the ids."
            )
        self._accounts.remove_token(token.id)
        return token

    def _put_user(self, name: str, rights: Mapping[str, Any]) -> User:
        if not _USER_NAME.fullmatch(name):
            raise InputError(
                f"user is {name!r}. Use up to 64 small letters, digits and any of _.@-, with none of those first."
            )
        if name == ADMIN.name and dataclasses.replace(ADMIN, **rights) != ADMIN:
            raise InputError(f"user {name} is the service's own, and has all rights. Choose another name.")
        if rights.get("role") is Role.ADMIN:
            rights = {"max_priority": None, "may_run_code": True, **rights}
        elif "role" in rights and (before := self._accounts.user(name)) and before.is_admin:
            rights = {"max_priority": 0, "may_run_code": False, **rights}
        self._accounts.put_user(User(name, **rights), rights)
        return self._user(name)

    def _user(self, name: str) -> User:
        if user := self._accounts.user(name):
            return user
        raise NotFoundError(f"there is no user {name}. `everstep token create {name}` adds one.")
