import pytest

from outlast.core.settings import Settings
from outlast.models.client import Models


@pytest.fixture
async def models():
    models = Models(Settings())
    yield models
    await models.close()


@pytest.fixture(params=["responses", "chat", "messages"])
def api(request):
    return request.param


@pytest.fixture(params=["responses", "chat"])
def openai_api(request):
    return request.param
