"""A real PostgreSQL on loopback."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import psutil
import psycopg

from everstep.service.cluster.machine import unused_port
from tests.support.programs import program
from tests.support.specs import wait_for
from tests.support.system import signal_all

PASSWORD = "the-password-of-the-database"


class Postgres:
    def __init__(self):
        self._folder, self._port = Path(tempfile.mkdtemp(prefix="postgres-")), unused_port()
        self._options = {"cwd": self._folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # it refuses to run as root
            shutil.chown(self._folder, "nobody")
            self._options["user"] = "nobody"
        (self._folder / "password").write_text(PASSWORD)
        initdb = [program("initdb"), "-D", "data", "-U", "everstep", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run([*initdb, "--auth", "scram-sha-256", "--pwfile", "password"], check=True, **self._options)
        self.start()

    def start(self):
        command = [program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(self._port), "-k", ""]
        with open(self._folder / "log", "a") as log:
            self._process = psutil.Popen(command, stderr=log, **self._options)
        wait_for(self._answers, "PostgreSQL")

    def crash(self):
        processes = [self._process, *self._process.children()]
        signal_all(processes, signal.SIGQUIT)  # at once, and with recovery at the next start
        self._process.wait()

    def new_database(self):
        name = f"d{uuid.uuid4().hex}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    @contextlib.contextmanager
    def pooled(self, url):
        """Gives the URL of that database behind a PgBouncer that has two sessions, and lends one for a transaction."""
        port = unused_port()
        settings = {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": "", "pool_mode": "transaction"}
        settings |= {"auth_type": "scram-sha-256", "auth_file": "users", "default_pool_size": 2}
        settings |= {"server_round_robin": 1}
        lines = ["[databases]", f"* = host=127.0.0.1 port={self._port}", "[pgbouncer]"]
        (self._folder / "pool.ini").write_text("\n".join([*lines, *(f"{k} = {v}" for k, v in settings.items()), ""]))
        (self._folder / "users").write_text(f'"everstep" "{PASSWORD}"\n')
        pooled = url.replace(f":{self._port}/", f":{port}/")
        with subprocess.Popen([program("pgbouncer"), "--quiet", "pool.ini"], **self._options) as pooler:
            try:
                wait_for(lambda: pooler.poll() is not None or self._answers(pooled), "PgBouncer")
                yield pooled
            finally:
                pooler.kill()

    def close(self):
        self.crash()
        shutil.rmtree(self._folder)

    def _url(self, database):
        return f"postgresql://everstep:{PASSWORD}@127.0.0.1:{self._port}/{database}"

    def _answers(self, url=None):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(url or self._url("postgres")):
            return True
