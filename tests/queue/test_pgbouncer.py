import os
import shutil
import tempfile
from pathlib import Path

import pytest
import sqlalchemy as sa

from offab.queue import Queue
from tests.queue.builders import apply_decisions, get_states, make_decision, make_project
from tests.services import find_free_port, find_program, is_listening, run_server

pytestmark = pytest.mark.services


@pytest.fixture
def pooled_url(postgres_url):
    """PgBouncer in transaction mode, where all clients share one connection to the server."""
    url, port = sa.make_url(postgres_url), find_free_port()
    user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory(prefix="offab-pgbouncer-") as directory:
        Path(directory, "users").write_text(f'"{url.username}" "{url.password}"\n')
        Path(directory, "pool.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={url.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 1\n"
        )
        for path in (directory, *Path(directory).iterdir()) if user else ():
            shutil.chown(path, user)
        command = [find_program("pgbouncer", "PgBouncer", ["/usr/sbin"]), "pool.ini"]
        with run_server(command, directory, lambda: is_listening(port), user=user):
            yield url.set(port=int(port)).render_as_string(hide_password=False)


def test_the_queue_works_behind_pgbouncer(tmp_path, pooled_url, monkeypatch):
    monkeypatch.setenv("QUEUE_URL", pooled_url)
    project = make_project(tmp_path, url="${QUEUE_URL}", name="pooled", capacity=20)
    names = [f"model-{number}" for number in range(10)]  # psycopg prepares after five repeats
    for day in (1, 2, 3):
        apply_decisions(project, *map(make_decision, names), day=day)
    Queue.open(project).claim("model-0", by="platform")
    assert get_states(project) == dict.fromkeys(names, "queued") | {"model-0": "running"}
