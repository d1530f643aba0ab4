"""The client's HTTP: where the service is, and how its refusals become exceptions."""

import contextlib
import os
import ssl
import time
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote, urlsplit

import httpx

from everstep.service.domain.home import find_token
from everstep.workers.contract.errors import EverstepError, InputError

OnProgress = Callable[[str, int, int], object]  # what is being done, the bytes done, and the bytes in all

DEFAULT_URL = "http://127.0.0.1:8470"
_AWAY = (502, 503, 504)


class UnreachableError(EverstepError):
    """The service or its database does not answer."""


class Transport:
    def __init__(self, url: str | None, token: str | None, ca_file: str | None) -> None:
        self.url = url or os.environ.get("EVERSTEP_URL") or DEFAULT_URL
        token = token or find_token()
        try:
            is_local = urlsplit(self.url).hostname in ("127.0.0.1", "localhost", "::1")
            if not self.url.startswith(("http://", "https://")):
                raise ValueError("it does not start with http:// or https://")
            self._http = httpx.Client(
                base_url=self.url,
                headers={"Authorization": f"Bearer {token}"} if token else {},
                timeout=120,
                trust_env=not is_local,
                verify=_trusted(ca_file or os.environ.get("EVERSTEP_CA_FILE"))
                if self.url.startswith("https")
                else True,
            )
        except (ValueError, httpx.InvalidURL) as error:
            raise InputError(f"EVERSTEP_URL is {self.url}, but {error}. Write it as {DEFAULT_URL}.") from None
        self._patience_seconds = 0.0

    def request(self, method: str, path: str, **options: Any) -> Any:
        deadline = time.monotonic() + (self._patience_seconds if method == "GET" else 0)
        while True:
            try:
                with self.streaming(method, path, **options) as response:
                    return None if response.status_code == 204 else self._json(response)
            except UnreachableError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(1)

    @contextlib.contextmanager
    def streaming(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if response.is_error:
                    kind = UnreachableError if response.status_code in _AWAY else EverstepError
                    detail = self._json(response).get("detail", response.reason_phrase)
                    raise (InputError if response.is_client_error else kind)(detail)
                yield response
        except httpx.HTTPError as error:
            raise self._unreachable(error) from None

    @contextlib.contextmanager
    def patient(self, seconds: float) -> Iterator[None]:
        """Meanwhile, reads outlast a restart of the service."""
        before, self._patience_seconds = self._patience_seconds, seconds
        try:
            yield
        finally:
            self._patience_seconds = before

    def _json(self, response: httpx.Response) -> dict[str, Any]:
        response.read()
        with contextlib.suppress(ValueError):
            if isinstance(answer := response.json(), dict):
                return answer
        raise self._unreachable(f"its answer, of status {response.status_code}, is not a JSON object")

    def _unreachable(self, cause: object) -> UnreachableError:
        advice = "Start `everstep serve`, or set EVERSTEP_URL."
        if "CERTIFICATE_VERIFY_FAILED" in str(cause):
            advice = "If you trust its certificate, name that in EVERSTEP_CA_FILE."
        return UnreachableError(f"no Everstep service answers at {self.url} ({cause}). {advice}")


def segment(name: str) -> str:
    """Any text, as one part of a path."""
    return quote(name, safe="", errors="replace").replace(".", "%2E") or "-"


def _trusted(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise InputError(
            f"EVERSTEP_CA_FILE is {ca_file}, which cannot be used: {error.strerror}. Give a PEM file."
        ) from None
