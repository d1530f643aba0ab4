"""What S3, Google's store and NFS do that the tests' own server and disk do not."""

import builtins
import errno
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from everstep.workers.storage import local_path, remote_path
from everstep.workers.storage.generations import Generations, SupersededError
from everstep.workers.storage.output import Output
from everstep.workers.storage.paths import storage_path
from everstep.workers.storage.store_errors import StoreError, is_outage, translated


@pytest.fixture
def answers(monkeypatch):
    """The answers that a server on loopback will give to conditional writes, through the real s3fs."""
    answers, codes = [], {409: "ConditionalRequestConflict", 412: "PreconditionFailed"}

    class S3(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status = answers.pop(0) if self.headers["If-None-Match"] == "*" else 400
            self.answer(status, f"<Error><Code>{codes[status]}</Code></Error>".encode() if status in codes else b"")

        def do_GET(self):
            self.answer(200, b"a rival's")

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.setattr(remote_path, "_CONFLICT_PAUSES_SECONDS", (0, 0))
    monkeypatch.setattr(remote_path.RemotePath, "check_create", lambda _: None)
    with ThreadingHTTPServer(("127.0.0.1", 0), S3) as server:
        settings = {"ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}", "EC2_METADATA_DISABLED": "true"}
        for name, value in (settings | {"ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "secret"}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield answers
        server.shutdown()


def test_conditional_write_that_met_another_is_sent_again(answers):
    claim = storage_path("s3://bucket/claim")
    answers += [409, 409, 200, 409, 412, 409, 409, 409]
    claim.create(b"mine")
    with pytest.raises(FileExistsError):
        claim.create(b"mine")
    with pytest.raises(StoreError, match="another request is changing it") as caught:
        claim.create(b"mine")
    assert is_outage(caught.value)
    assert answers == []


def raised_by_gcsfs(name, code=None):
    return type(name, (Exception,), {"code": code})("the store's words")


@pytest.mark.parametrize(
    ("error", "number", "words"),
    [
        *((raised_by_gcsfs("HttpError", code), errno.EAGAIN, "the store's words") for code in (408, 429, 500, "503")),
        *((raised_by_gcsfs(name), errno.EAGAIN, "words") for name in ("ProxyError", "ServerDisconnectedError")),
        (raised_by_gcsfs("HttpError", 416), errno.ERANGE, "shorter"),
        (raised_by_gcsfs("HttpError", 401), errno.EIO, "access is denied"),
        (OSError("Forbidden: bucket/file\nno right"), errno.EIO, "access is denied"),
        (raised_by_gcsfs("RefreshError"), errno.EIO, "check the credentials"),
        (raised_by_gcsfs("HttpError", 412), errno.EEXIST, "exists"),
        (FileExistsError("bucket/file"), errno.EEXIST, "exists"),
        (FileNotFoundError("bucket/file"), errno.ENOENT, "No such file"),
    ],
)
def test_errors_of_gcsfs_are_sorted_as_those_of_s3fs(error, number, words):
    with pytest.raises(OSError, match=words) as caught, translated("gs://bucket/file"):
        raise error
    assert caught.value.errno == number


@pytest.fixture
def nfs(monkeypatch):
    """As nfs(5) has it: a name that was missing stays so, until its folder is opened. The test's writes are remote."""
    missing = set()

    def looking_up(call, opens):
        def looked_up(path, *arguments, **options):
            name = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
            if any(f"{name}/".startswith(f"{absent}/") for absent in missing):
                raise FileNotFoundError(errno.ENOENT, "remembered", name)
            try:
                result = call(path, *arguments, **options)
            except FileNotFoundError:
                while not os.access(os.path.dirname(name), os.F_OK):
                    name = os.path.dirname(name)
                missing.add(name)
                raise
            missing.difference_update([absent for absent in missing if opens and os.path.dirname(absent) == name])
            return result

        return looked_up

    for name in ("stat", "open", "listdir", "scandir"):
        monkeypatch.setattr(os, name, looking_up(getattr(os, name), opens=name != "stat"))
    monkeypatch.setattr(local_path, "open", looking_up(builtins.open, opens=True), raising=False)


def test_old_controller_sees_the_claim_that_another_node_has_just_made(tmp_path, nfs):
    (tmp_path / "generations").mkdir()
    generations = Generations(Output(tmp_path))
    generations.claim(0)
    generations.check_current()
    (tmp_path / "generations/000002.json").write_text("{}")
    assert not os.path.exists(tmp_path / "generations/000002.json")
    with pytest.raises(SupersededError):
        generations.check_current()


@pytest.mark.parametrize(
    "look",
    [
        lambda file: file.status(),
        lambda file: file.read_bytes(),
        lambda file: file.read_into(memoryview(bytearray(1)), 0),
        lambda file: file.parent.names(),
        lambda file: file.parent.files(),
        lambda file: list(file.parent.parent.glob("step-*/*")),
    ],
)
def test_checkpoint_of_another_node_is_found_where_there_was_none(tmp_path, nfs, look):
    file = storage_path(tmp_path) / "checkpoints/step-1/manifest"
    assert not file.exists()
    os.mkdir(file.parent.parent)
    os.mkdir(file.parent)
    file.write_text("whole")
    assert look(file)
