"""Who may do what, and where their jobs may read and write."""

from dataclasses import dataclass
from enum import StrEnum

from everstep.workers.contract.errors import InputError
from everstep.workers.contract.launch import Login
from everstep.workers.storage.locations import canonical, is_within


class Role(StrEnum):
    VIEWER = "viewer"
    USER = "user"
    ADMIN = "admin"


class ForbiddenError(InputError):
    pass


@dataclass(frozen=True)
class User:
    """None is no limit."""

    name: str
    role: Role = Role.USER
    max_devices: int | None = None
    max_priority: int | None = 0
    may_run_code: bool = False
    may_read_logs: bool = False  # of all jobs, with the rows and tracebacks in their events
    shared_logins: tuple[Login, ...] = ()  # of the service's account
    max_upload_bytes: int | None = None  # of all uploads together

    @property
    def is_admin(self) -> bool:
        return self.role is Role.ADMIN

    @property
    def withheld_logins(self) -> tuple[Login, ...]:
        return () if self.is_admin else tuple(login for login in Login if login not in self.shared_logins)

    def sees_all_of(self, owner: str) -> bool:
        return self.is_admin or self.name == owner

    def sees_data_of(self, owner: str) -> bool:
        return self.sees_all_of(owner) or self.may_read_logs

    def require(self, role: Role, deed: str) -> None:
        if list(Role).index(self.role) < list(Role).index(role):
            raise ForbiddenError(f"{self.name} has the role {self.role}, and it takes the role {role} to {deed}.")

    def require_ownership(self, job_id: str, owner: str, deed: str = "change") -> None:
        self.require(Role.USER, f"{deed} a job")
        if not self.sees_all_of(owner):
            raise ForbiddenError(f"job {job_id} is {owner}'s, and only its owner or an admin may {deed} it.")


ADMIN = User("admin", Role.ADMIN, max_priority=None, may_run_code=True)  # whose token is the service's own


@dataclass(frozen=True)
class Roots:
    """Each is a folder or a URL, in which `{user}` stands for the user's name."""

    users_folder: str  # holds a folder for each user
    writable: tuple[str, ...] = ()
    readable: tuple[str, ...] = ()
    private: tuple[str, ...] = ()  # the service's own files, which no root opens to anyone but an admin

    def own_folder(self, user: User) -> str:
        return canonical(f"{self.users_folder}/{user.name}")

    def uploads_folder(self, user: User) -> str:
        return f"{self.own_folder(user)}/uploads"

    def are_open_to(self, user: User) -> bool:
        return user.is_admin and not (self.writable or self.readable)

    def allows(self, user: User, location: str, to_write: bool = False) -> bool:
        if to_write and is_within(location, self.uploads_folder(user)):
            return False  # the service would trust a run's files that the user had made up
        if self.are_open_to(user):
            return True
        if is_within(location, self.own_folder(user)):
            return True
        if any(is_within(location, closed) for closed in (self.users_folder, *self.private)):
            return user.is_admin
        return any(is_within(location, root) for root in self._of(user, to_write))

    def check(self, user: User, field: str, location: str, to_write: bool = False) -> None:
        if not self.allows(user, location, to_write):
            places = ", ".join([self.own_folder(user), *self._of(user, to_write)])
            raise ForbiddenError(
                f"{field} leads to {location}, which is outside the roots where {user.name}'s jobs may "
                f"{'write' if to_write else 'read'}: {places}. Use a path under one of them, but not among the uploads."
            )

    def _of(self, user: User, to_write: bool) -> list[str]:
        roots = self.writable if to_write else self.writable + self.readable
        return [root.replace("{user}", user.name) for root in roots]
