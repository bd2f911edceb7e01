"""Keeps tests apart from the developer's accounts and data, and gives them real servers."""

import os
import signal
import tempfile

import pytest

from tests.support.servers import Minio, Temporal

ACCOUNT_PREFIXES = (
    "OUTLAST_",
    "TEMPORAL_",
    "OPENAI_",
    "ANTHROPIC_",
    "GROQ_",
    "AWS_",
    "AZURE_",
    "MODAL_",
    "E2B_",
    "OTEL_",
    "RCLONE_",
)
SET_ASIDE = "LIVE_"
"""An inherited `MODAL_TOKEN_ID` becomes `LIVE_MODAL_TOKEN_ID`, which only `live_env` reads."""

QUIET = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    "MODAL_CONFIG_PATH": "/nonexistent/modal.toml",
    "TEMPORAL_CONFIG_FILE": "/nonexistent/temporal.toml",
    "TEMPORAL_VERSION_CHECK_DISABLED": "1",
    "DO_NOT_TRACK": "1",
}


def pytest_configure(config):
    # A background job ignores SIGINT, and so would each process that a test starts and then interrupts.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    # Before collection, since some SDKs read their variables on import. Workers of xdist inherit the result.
    if hasattr(config, "workerinput"):
        return
    for name in [name for name in os.environ if name.startswith(ACCOUNT_PREFIXES)]:
        value = os.environ.pop(name)
        if not name.startswith("OUTLAST_TEST_"):
            name = SET_ASIDE + name
        os.environ[name] = value
    home = tempfile.TemporaryDirectory(prefix="outlast-home-", ignore_cleanup_errors=True)
    config.add_cleanup(home.cleanup)
    os.environ.update(QUIET, OUTLAST_HOME=home.name)


@pytest.fixture(scope="session")
def live_env():
    """The account variables that the run was started with, for tests against live services."""
    return {
        name.removeprefix(SET_ASIDE): value
        for name, value in os.environ.items()
        if name.startswith(SET_ASIDE)
    }


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """The test's own `OUTLAST_HOME`."""
    path = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("OUTLAST_HOME", str(path))
    return path


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """Shared by many tests: one that kills it starts it again."""
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="session")
def temporal(tmp_path_factory):
    """Shared by many tests: one that kills it starts it again."""
    with Temporal(tmp_path_factory.mktemp("temporal")) as server:
        yield server


@pytest.fixture
def s3_url(minio, monkeypatch):
    """A store's URL in a new bucket, with the AWS variables set to reach it."""
    minio.start()
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    return f"s3://{minio.new_bucket()}/store"


@pytest.fixture
async def deployment(temporal, home, tmp_path_factory, monkeypatch):
    """Its own task queue and store on the shared Temporal server."""
    from tests.support.deployment import Deployment  # Imports the SDKs, which must see the variables above.

    temporal.start()
    deployment = Deployment(temporal, tmp_path_factory.mktemp("deployment"), monkeypatch)
    try:
        yield deployment
    finally:
        await deployment.close()
