"""Posts faults and ends to the admin's addresses: in order, and at least once."""

import contextlib
import hashlib
import hmac
import json
import logging
import threading
import time
from collections.abc import Iterator
from typing import Any

import httpx

from everstep.service.store.database import OUTAGES
from everstep.service.store.histories import Deliveries
from everstep.service.store.transactions import DeposedError
from everstep.workers.contract.errors import InputError

_log = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 60
_GIVE_UP_SECONDS = 86400


def check_address(address: str) -> None:
    with contextlib.suppress(httpx.InvalidURL):
        if (url := httpx.URL(address)).scheme in ("http", "https") and url.host:
            return
    raise InputError("--webhook must be an http:// or https:// address.")  # not shown, as it may hold a secret


@contextlib.contextmanager
def sending_webhooks(deliveries: Deliveries, secret: str | None, poll_seconds: float = 1) -> Iterator[None]:
    """A thread for each address, so that one that is down holds up no other."""
    closed = threading.Event()
    for address in deliveries.addresses:
        sender = _Sender(deliveries, address, secret)
        threading.Thread(target=sender.run, args=[closed, poll_seconds], name="webhook", daemon=True).start()
    try:
        yield
    finally:
        closed.set()


class _Sender:
    def __init__(self, deliveries: Deliveries, address: str, secret: str | None) -> None:
        self._deliveries = deliveries
        self._address = address
        self._host = httpx.URL(address).host
        self._secret = secret

    def run(self, closed: threading.Event, poll_seconds: float) -> None:
        pause, is_local = poll_seconds, self._host in ("127.0.0.1", "localhost", "::1")
        with httpx.Client(timeout=_TIMEOUT_SECONDS, trust_env=not is_local) as http, contextlib.suppress(DeposedError):
            while not closed.wait(pause):
                with contextlib.suppress(*OUTAGES):
                    pause = poll_seconds if self._send_all(http) else min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _send_all(self, http: httpx.Client) -> bool:
        while oldest := self._deliveries.oldest(self._address):
            number, message = oldest
            if not self._send(http, message) and time.time() - message["event"]["time"] < _GIVE_UP_SECONDS:
                return False
            self._deliveries.remove(number)
        return True

    def _send(self, http: httpx.Client, message: dict[str, Any]) -> bool:
        """False if it is worth another try."""
        body, headers = json.dumps(message).encode(), {"Content-Type": "application/json"}
        if self._secret:
            signature = hmac.new(self._secret.encode(), body, hashlib.sha256).hexdigest()
            headers["X-Everstep-Signature"] = f"sha256={signature}"
        try:
            status = http.post(self._address, content=body, headers=headers).status_code
        except httpx.HTTPError as error:
            _log.warning("The webhook at %s was not reached (%s).", self._host, type(error).__name__)
            return False
        if status >= 300:
            _log.warning("The webhook at %s answered %d.", self._host, status)
        return status < 500 and status not in (408, 429)
