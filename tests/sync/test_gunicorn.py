"""Flask and Django under gunicorn itself, preloaded and forked."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest

from tests.integrations.redis_server import PATIENCE
from tests.sync.shop import Shop

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@contextmanager
def gunicorn(home, framework, threads):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = [f"--bind=fd://{listener.fileno()}", "--preload", "--workers=2", f"--threads={threads}"]
        options += ["--no-control-socket", "--timeout=0", f"tests.sync.shop:for_gunicorn({framework!r})"]
        process = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options],
            pass_fds=[listener.fileno()],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "APP_HOME": str(home)},
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        with httpx2.Client(base_url=url, timeout=2 * PATIENCE, trust_env=False) as client:
            yield lambda path, tenant="acme": client.get(path, headers={"x-tenant": tenant, "connection": "close"})
    finally:
        process.terminate()
        process.wait()


@pytest.mark.parametrize(("framework", "threads"), [("flask", 1), ("flask", 4), ("django", 4)])
def test_workers_keep_tenants_apart_tell_the_truth_and_close_what_they_opened(tmp_path, framework, threads):
    tenants = ["acme", "globex"] * 8
    with gunicorn(tmp_path, framework, threads) as get, ThreadPoolExecutor(4) as pool:
        streams = pool.map(get, [f"/stream?note={number}" for number in range(len(tenants))], tenants)
        assert [stream.text for stream in streams] == [f"{tenant}-key\n" * 2 for tenant in tenants]
        assert get("/saved?parent=none").status_code == 500
        assert get("/saved", "nobody").status_code == 403
        assert get("/budget").headers["retry-after"] == "60"
        with pytest.raises(httpx2.RemoteProtocolError):
            get("/stream?parent=none")
    assert Shop(tmp_path / "shop.db").notes() == sorted(map(str, range(len(tenants))))

    log = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    heard, closed = ([pid for what, pid in log if what == kind] for kind in ("heard", "closed"))
    assert len(heard) == len(tenants)
    assert set(heard) < set(closed) and len(closed) == len(set(closed))  # the master has closed its own too
