"""A real PostgreSQL on loopback, in a folder of its own."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

PASSWORD = "open-sesame-42"
PATIENCE = 90

_AS_ITS_USER = {"user": "postgres", "group": "postgres", "extra_groups": []} if os.geteuid() == 0 else {}
"""PostgreSQL refuses to run as root."""


def programs():
    """The folder that has the server. Debian keeps it off the path."""
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = installed[-1] if installed else shutil.which("initdb")
    return initdb and Path(initdb).resolve().parent


class Server:
    def __init__(self, folder, durable):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._folder, self._durable, self._numbers = folder, durable, itertools.count()
        self.process = None
        (folder / "password").write_text(PASSWORD)
        if _AS_ITS_USER:
            for path in (folder, folder / "password"):
                shutil.chown(path, "postgres")
        options = ["--username=app", "--auth=password", "--pwfile=password", "--encoding=UTF8", "--no-locale"]
        command = [programs() / "initdb", "--no-sync", *options, "data"]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL, **_AS_ITS_USER)

    def start(self):
        if self.process is None:
            settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""}
            settings["fsync"] = self._durable
            command = [programs() / "postgres", "-D", "data", *(f"--{key}={value}" for key, value in settings.items())]
            self.process = subprocess.Popen(command, cwd=self._folder, stderr=subprocess.DEVNULL, **_AS_ITS_USER)
            until(self._answers)

    def crash(self):
        """Ends every connection at once, and leaves the next start to recover from the log."""
        if self.process is not None:
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait()
            self.process = None

    def new_database(self):
        """The URL of a new user, who sees only an empty schema of its own."""
        name = f"ledger_{next(self._numbers)}"
        with self._connect() as connection:
            connection.execute(f"CREATE USER {name} PASSWORD '{PASSWORD}'")
            connection.execute(f"CREATE SCHEMA AUTHORIZATION {name}")
        return f"postgresql+psycopg://{name}:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    def _connect(self):
        return psycopg.connect(f"postgresql://app:{PASSWORD}@127.0.0.1:{self.port}/postgres", autocommit=True)

    def _answers(self):
        assert self.process.poll() is None, "PostgreSQL did not start"
        try:
            self._connect().close()
        except psycopg.OperationalError:
            return False
        return True


@contextmanager
def running(durable=False):
    if not programs():
        (pytest.fail if "CI" in os.environ else pytest.skip)("PostgreSQL's server is not installed")
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is closed to other users
        server = Server(Path(folder), durable)
        try:
            server.start()
            yield server
        finally:
            server.crash()


def until(condition):
    """For changes in another process, which give nothing to wait on."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result
