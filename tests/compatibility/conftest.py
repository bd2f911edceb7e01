import pytest

from tests.compatibility import releases


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    return releases.unpack("0.1.0", tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="session")
def last_release(tmp_path_factory):
    return releases.unpack("0.2.0", tmp_path_factory.mktemp("release"))
