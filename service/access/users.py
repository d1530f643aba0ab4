"""Who may do what."""

from dataclasses import dataclass
from enum import StrEnum

from everstep.workers.contract.errors import InputError
from everstep.workers.contract.logins import Login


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
