import uuid
from pathlib import Path

import pytest
import s3fs  # noqa: F401 - loaded once, and not in every forked site

from benchmarks import buckets
from benchmarks.site_chaos import Site


@pytest.fixture(scope="session")
def s3_port():
    if reason := buckets.missing_requirement():
        pytest.skip(reason)
    with buckets.server() as port:
        yield port


@pytest.fixture
def bucket(s3_port, monkeypatch):
    """A URL of its own, and the options that reach it."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return f"s3://{buckets.BUCKET}/{uuid.uuid4().hex}", buckets.options_for("127.0.0.1", s3_port)


@pytest.fixture
def start():
    """Starts a job as a site of its own. All are ended with the test."""
    started = []

    def start(job):
        started.append(Site(job, Path.cwd()))
        return started[-1]

    yield start
    for site in started:
        site.kill()
