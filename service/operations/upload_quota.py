"""Keeps a user's uploads within their quota, without a listing for each file."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from everstep.service.domain.users import ForbiddenError, User
from everstep.workers.storage.paths import storage_path
from everstep.workers.storage.trees import sizes_within

_MEASURE_SECONDS = 30  # after which what other services have taken in counts too


class UploadMeter:
    """Of one user's folder, for all of this process's requests."""

    def __init__(self, folder: str) -> None:
        self._folder = storage_path(folder)
        self._lock = threading.Lock()
        self._stored_bytes = self._arriving_bytes = 0
        self._measured_at = -float("inf")

    @contextlib.contextmanager
    def receiving(self, user: User) -> Iterator[Callable[[int], None]]:
        """Gives a function that takes the upload's size so far, and raises ForbiddenError if there is no room."""
        taken_bytes = 0

        def grow_to(size_bytes: int) -> None:
            nonlocal taken_bytes
            if user.max_upload_bytes is not None and size_bytes > taken_bytes:
                self._take(user, user.max_upload_bytes, size_bytes - taken_bytes)
                taken_bytes = size_bytes

        try:
            yield grow_to
        finally:
            with self._lock:  # if the upload has failed, the next measurement corrects this
                self._arriving_bytes -= taken_bytes
                self._stored_bytes += taken_bytes

    def _take(self, user: User, quota_bytes: int, more_bytes: int) -> None:
        with self._lock:
            is_stale = time.monotonic() - self._measured_at > _MEASURE_SECONDS
            if is_stale or self._stored_bytes + self._arriving_bytes + more_bytes > quota_bytes:
                sizes = sizes_within(self._folder).items()
                self._stored_bytes = sum(size for name, size in sizes if not name.startswith((".", "files/.")))
                self._measured_at = time.monotonic()
            if (used_bytes := self._stored_bytes + self._arriving_bytes) + more_bytes > quota_bytes:
                raise ForbiddenError(
                    f"the upload would take {user.name}'s uploads to {used_bytes + more_bytes:,} bytes, over the quota "
                    f"of {quota_bytes:,}. `everstep clean` removes those that no run needs. Or ask an admin to delete "
                    f"old runs, or for `everstep user set {user.name} --max-uploads-gb`."
                )
            self._arriving_bytes += more_bytes
