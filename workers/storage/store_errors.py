"""Turns whatever a store's library raises into an OSError that names the URL and the cause."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator

_CHECK_CREDENTIALS = "check the credentials of the service and the nodes"
# In the names of the libraries' errors. gcsfs raises ProxyError for a 502.
_UNANSWERED = re.compile("Connect|Disconnect|Timeout|Payload|Incomplete|ProxyError|TransportError|ClientOSError")
_CONFLICT = "ConditionalRequestConflict"
_CAUSES = {
    "NoSuchBucket": "the bucket does not exist",
    "NoCredentialsError": "no credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "InvalidAccessKeyId": f"the store does not know the access key; {_CHECK_CREDENTIALS}",
    "SignatureDoesNotMatch": f"the secret key is wrong; {_CHECK_CREDENTIALS}",
    "AccessDenied": f"access is denied; {_CHECK_CREDENTIALS}",
    **dict.fromkeys(("401", "403"), f"access is denied; {_CHECK_CREDENTIALS}"),
    **dict.fromkeys(("DefaultCredentialsError", "RefreshError"), f"Google gave no token; {_CHECK_CREDENTIALS}"),
    "EndpointConnectionError": "the store cannot be reached; check AWS_ENDPOINT_URL and the network",
    **dict.fromkeys(("ConnectTimeoutError", "ReadTimeoutError", "FSTimeoutError"), "the store did not answer in time"),
}


class StoreError(OSError):
    """The store is absent or refuses. It says nothing of what the store holds."""

    def __str__(self) -> str:
        return str(self.strerror)


class ConflictError(StoreError):
    """S3's 409: the conditional write met another request for the same object, and is to be sent again."""


def store_error(url: str, cause: str, number: int = errno.EIO) -> StoreError:
    return StoreError(number, f"{url}: {cause}")


def is_outage(error: BaseException | None) -> bool:
    """True if it comes of a store that may soon answer again, however it has been reworded since."""
    while error and not isinstance(error, StoreError):
        error = error.__cause__ or error.__context__
    return isinstance(error, StoreError) and error.errno == errno.EAGAIN


@contextlib.contextmanager
def translated(url: str) -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except Exception as error:  # each library has its own, and few are OSErrors
        raise _translate(url, error) from None


def _translate(url: str, error: Exception) -> OSError:
    code, status = _code_and_status(error)
    is_unanswered = any(_UNANSWERED.search(type(one).__name__) for one in (error, error.__cause__))
    number = errno.EAGAIN if is_unanswered or status in (408, 429) or status >= 500 else errno.EIO
    if code == _CONFLICT:
        return ConflictError(errno.EAGAIN, f"{url}: another request is changing it")
    if code in _CAUSES:
        return store_error(url, _CAUSES[code], number)
    if code == "PreconditionFailed" or status == 412 or isinstance(error, FileExistsError):
        return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), url)
    # Some libraries call a refused connection a missing file.
    if isinstance(error, FileNotFoundError) and not isinstance(error.__cause__, OSError):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    if code == "InvalidRange" or status == 416:
        return store_error(url, "it is shorter than it was", errno.ERANGE)
    if code == "NotImplemented" or isinstance(error, NotImplementedError):
        return store_error(url, "the store does not support this request", errno.ENOTSUP)
    if isinstance(error, ImportError):
        return store_error(url, f"the fsspec package for this kind of store is missing ({error})")
    if isinstance(error, ValueError) and "Protocol not known" in str(error):
        return store_error(url, "fsspec knows no such kind of store")
    cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
    return store_error(url, str(getattr(cause, "strerror", None) or cause) or type(cause).__name__, number)


def _code_and_status(error: Exception) -> tuple[str, int]:
    """s3fs keeps botocore's answer as the cause. gcsfs has the HTTP status as `code`, and a 403 only in words."""
    if isinstance(response := getattr(error.__cause__, "response", None), dict):
        return response.get("Error", {}).get("Code", ""), response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    if (status := str(getattr(error, "code", ""))).isdecimal():
        return status, int(status)
    return ("403", 403) if str(error).startswith("Forbidden: ") else (type(error).__name__, 0)
