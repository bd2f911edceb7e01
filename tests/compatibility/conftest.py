import pytest

from tests.compatibility import first_release


@pytest.fixture(scope="session")
def old_release(tmp_path_factory):
    return first_release.unpack(tmp_path_factory.mktemp("release"))
