"""A real S3 server, SeaweedFS, on loopback."""

import contextlib
import json
import os
import subprocess
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

import botocore.config
import botocore.exceptions
import botocore.session

from everstep.service.cluster.machine import unused_port
from everstep.workers.processes.linux import die_with_parent
from everstep.workers.storage.remote_path import RemotePath
from tests.support.programs import program
from tests.support.specs import wait_for

BUCKET = "everstep"
_KEY, _SECRET = "test-key", "test-secret"
_PARTS = ("master", "volume", "filer", "s3")
_PORTS = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]


@dataclass(frozen=True)
class S3Server:
    url: str
    environment: dict

    def new_folder(self):
        return f"{self.url}/{uuid.uuid4().hex[:8]}"

    def client(self):
        """One that owes nothing to the code under test."""
        return botocore.session.Session().create_client(
            "s3",
            region_name="us-east-1",
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            aws_access_key_id=_KEY,
            aws_secret_access_key=_SECRET,
            config=botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}),
        )


@contextlib.contextmanager
def s3_server():
    ports = dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": _KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    server = S3Server(f"s3://{BUCKET}", environment)
    with tempfile.TemporaryDirectory(prefix="everstep-s3-") as name, open(Path(name, "log"), "wb") as log:
        process = subprocess.Popen(
            _command(Path(name), ports),
            cwd=name,
            env={"HOME": name, "TMPDIR": name},
            stdout=log,
            stderr=log,
            preexec_fn=die_with_parent,
        )
        try:
            client = server.client()
            wait_for(lambda: process.poll() is not None or _stores_objects(client), "SeaweedFS", 90)
            assert process.poll() is None, Path(log.name).read_text()[-3000:]
            yield server
        finally:
            process.kill()
            process.wait()
            for part in _PARTS:  # no option moves these
                Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock").unlink(missing_ok=True)


def _command(folder, ports):
    user = {"name": "test", "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    options = {
        **ports,
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 32,
        "volume.minFreeSpace": "64MiB",
        "filer.localSocket": folder / "filer.sock",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.ip.bind": "127.0.0.1",
        "s3.localSocket": folder / "s3.sock",
        "s3.port.iceberg": 0,
    }
    return [program("weed"), "server", *(f"-{name}={value}" for name, value in options.items())]


def _free_ports(count):
    ports = set()
    while len(ports) < count:
        ports.add(unused_port())
    return list(ports)


def _stores_objects(client):
    try:
        if not client.list_buckets()["Buckets"]:
            client.create_bucket(Bucket=BUCKET)
        for _ in range(2):  # the first gets through, and then the master holds writes back while it warms up
            client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
        return False
    return True


def record_requests(monkeypatch):
    """A list that gets the method, the file's name and the options of each request to a store."""
    requests, call = [], RemotePath._call

    def recorded(path, method, *arguments, **options):
        requests.append((method, path.name, options))
        return call(path, method, *arguments, **options)

    monkeypatch.setattr(RemotePath, "_call", recorded)
    return requests
