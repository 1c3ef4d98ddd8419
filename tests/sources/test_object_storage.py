"""Listing object storage, against mock servers on loopback."""

import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import fsspec
import pytest

from offab.errors import InputError
from offab.sources.files import find_files
from tests.sources.mock_servers import serve_on_loopback

KEYS = [f"logs/2026-03-01/{region}/part-0.parquet" for region in ("eu", "us")]
FAILING_PREFIX = "logs/2026-03-01/us/"


class S3Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def send_body(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Type", "application/xml")
        self.end_headers()
        self.wfile.write(body.encode())

    def do_HEAD(self):
        self.send_body(404, "")

    def do_GET(self):
        query = dict(parse_qsl(urlsplit(self.path).query))
        prefix, entries = query.get("prefix", ""), set()
        if self.server.failure and prefix.startswith(FAILING_PREFIX):
            status, code = self.server.failure
            return self.send_body(status, f"<Error><Code>{code}</Code><Message/></Error>")
        for key in (key for key in KEYS if key.startswith(prefix)):
            head, separator, _ = key.removeprefix(prefix).partition("/")
            entries.add(
                f"<CommonPrefixes><Prefix>{prefix}{head}/</Prefix></CommonPrefixes>"
                if query.get("delimiter") and separator
                else f'<Contents><Key>{key}</Key><Size>9</Size><ETag>"1"</ETag></Contents>'
            )
        listing = f"<KeyCount>{len(entries)}</KeyCount>{''.join(sorted(entries))}"
        return self.send_body(200, f"<ListBucketResult>{listing}</ListBucketResult>")


@pytest.fixture
def s3_server(monkeypatch):
    s3fs = pytest.importorskip("s3fs")
    with serve_on_loopback(S3Handler) as server:
        server.failure = None
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_MAX_ATTEMPTS"):
            monkeypatch.setenv(name, "1")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
        s3fs.S3FileSystem.clear_instance_cache()
        yield server
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.mark.parametrize(
    ("failure", "error"),
    [((403, "AccessDenied"), InputError), ((500, "InternalError"), ConnectionError)],
)
def test_a_failed_listing_of_one_prefix_is_an_error(s3_server, failure, error):
    path = "s3://bucket/logs/{date}/*/*.parquet"
    assert [file.url for file in find_files(path, Path())] == [f"s3://bucket/{key}" for key in KEYS]
    s3_server.failure = failure
    with pytest.raises(error, match="can't be listed"):
        find_files(path, Path())


@pytest.mark.parametrize(
    "pattern",
    [
        *("a", "a/", "a/1.csv", "a/*.csv", "a/*", "*/b", "*/b/2.csv", "a/**", "a/**/*.csv"),
        *("**/c", "**/b/*.csv", "a/[12].csv", "a/?.csv", "absent", "absent/*", "a/1.csv/*"),
    ],
)
def test_a_pattern_matches_the_same_files_as_on_disk(tmp_path, pattern):
    memory = fsspec.filesystem("memory")
    for name in ("a/1.csv", "a/b/2.csv", "a/b/c/3.txt", "a/_SUCCESS", "ab/b/2.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("1")
        memory.pipe(f"/listing/{name}", b"1")
    names = [file.name for file in find_files(f"memory://listing/{pattern}", tmp_path)]
    assert names == [f"memory://listing/{file.name}" for file in find_files(pattern, tmp_path)]


class AzureHandler(S3Handler):
    def do_GET(self):
        prefix = dict(parse_qsl(urlsplit(self.path).query))["prefix"]
        entry = (
            "<Blob><Name>logs/2026-03-01.parquet</Name><Properties><Etag>1</Etag>"
            "<Content-Length>9</Content-Length><BlobType>BlockBlob</BlobType></Properties>"
            "<Metadata/></Blob>"
            if prefix == "logs/"
            else "<BlobPrefix><Name>logs/</Name></BlobPrefix>"
        )
        body = f"<Prefix>{prefix}</Prefix><Delimiter>/</Delimiter><Blobs>{entry}</Blobs>"
        self.send_body(200, f'<EnumerationResults ContainerName="lake">{body}</EnumerationResults>')


def test_an_azure_url_keeps_its_account():
    """It runs in a child process, because adlfs prints a traceback when the interpreter exits."""
    directory = "abfss://lake@shop.dfs.core.windows.net/logs"
    script = (
        "import pathlib, sys; from offab.sources.files import find_files;"
        "(file,) = find_files(sys.argv[1], pathlib.Path()); print(file.url, file.day)"
    )
    with serve_on_loopback(AzureHandler) as server:
        endpoint = f"BlobEndpoint=http://127.0.0.1:{server.server_port}/shop"
        connection = f"AccountName=shop;AccountKey=dGVzdA==;{endpoint}"
        output = subprocess.check_output(
            [sys.executable, "-c", script, f"{directory}/{{date}}.parquet"],
            env=os.environ | {"AZURE_STORAGE_CONNECTION_STRING": connection},
            text=True,
        )
    assert output.split() == [f"{directory}/2026-03-01.parquet", "2026-03-01"]
