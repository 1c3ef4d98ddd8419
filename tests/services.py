"""Real PostgreSQL, Redis and S3-compatible servers on loopback, for tests marked `services`."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest


@pytest.fixture(scope="session")
def postgres_url():
    with start_postgres_server() as url:
        yield url


@contextmanager
def start_postgres_server():
    """The SQLAlchemy URL, password included, of an empty database."""
    versions = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    initdb = Path(find_program("initdb", "PostgreSQL", versions))
    port, password = find_free_port(), secrets.token_hex(12)
    user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    with tempfile.TemporaryDirectory(prefix="offab-postgres-") as directory:
        Path(directory, "password").write_text(password)
        if user:
            for path in (directory, f"{directory}/password"):
                shutil.chown(path, user)
        setup = [initdb, "-D", "data", "-U", "offab", "--pwfile=password", "-A", "scram-sha-256"]
        setup += ["-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run(setup, cwd=directory, user=user, check=True, capture_output=True)
        command = [initdb.with_name("postgres"), "-D", "data", "-F", "-h", "127.0.0.1"]
        command += ["-p", port, "-k", ""]
        probe = [initdb.with_name("pg_isready"), "-q", "-h", "127.0.0.1", "-p", port]

        def is_ready():
            return subprocess.run(probe, check=False).returncode == 0

        with run_server(command, directory, is_ready, user=user):
            yield f"postgresql+psycopg://offab:{password}@127.0.0.1:{port}/postgres"


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    port = find_free_port()
    command = [find_program("redis-server", "Redis"), "--bind", "127.0.0.1", "--port", port]
    command += ["--save", ""]
    with run_server(command, tmp_path_factory.mktemp("redis"), lambda: is_listening(port)):
        yield f"redis://127.0.0.1:{port}/0"


@pytest.fixture(scope="session")
def s3_url(tmp_path_factory):
    with start_s3_server(tmp_path_factory.mktemp("s3")) as url:
        yield url


@contextmanager
def start_s3_server(directory):
    """s3://BUCKET, with the AWS_* variables that lead to it set in the environment."""
    import s3fs

    port, secret = find_free_port(), secrets.token_hex(12)
    command = [find_program("minio", "conda-forge's minio-server"), "server", "buckets"]
    command += ["--address", f"127.0.0.1:{port}", "--certs-dir", "certs"]
    settings = {"ROOT_USER": "offab", "ROOT_PASSWORD": secret, "BROWSER": "off", "UPDATE": "off"}
    env = os.environ | {f"MINIO_{name}": value for name, value in settings.items()}
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "offab",
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with (
        run_server(command, directory, lambda: _is_serving(port), env=env),
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
            patch.delenv(name, raising=False)
        for name, value in variables.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        s3fs.S3FileSystem().mkdir("offab")
        yield "s3://offab"


def find_program(name, package, directories=()):
    path = os.pathsep.join([*map(str, directories), os.environ["PATH"]])
    return shutil.which(name, path=path) or pytest.fail(f"{name} isn't on PATH: install {package}")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(port))) == 0


def _is_serving(port):
    health = f"http://127.0.0.1:{port}/minio/health/cluster"
    return is_listening(port) and httpx.get(health, trust_env=False).is_success


@contextmanager
def run_server(command, directory, is_ready, **options):
    log = Path(directory, "server.log")
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=directory, stdout=output, stderr=output, **options)
    try:
        deadline = time.monotonic() + 60
        while not is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"{command[0]} didn't start:\n{log.read_text()}")
            time.sleep(0.05)
        yield
    finally:
        process.send_signal(signal.SIGINT)  # to PostgreSQL, SIGTERM means to wait for clients
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()
