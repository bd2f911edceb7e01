import os
import subprocess
import sys

import pytest
from modal_proto import api_pb2 as api

from outlast.core.errors import OutlastError
from outlast.sandboxes.launch import relay_command
from outlast.sandboxes.provider import BucketMount
from tests.hosted.support import shell, spec
from tests.support.modal_server import UNSTARTABLE

KEYS = {"AWS_ACCESS_KEY_ID": "bucket-key", "AWS_SECRET_ACCESS_KEY": "bucket-secret"}
R2 = "https://account.r2.cloudflarestorage.com"


@pytest.fixture
def kind():
    return "modal"


async def test_by_default_a_sandbox_has_a_day_no_network_and_little_memory_reserved(server, provider):
    await provider.create(spec())
    definition = server.created[0].definition
    assert definition.network_access.network_access_type == api.NetworkAccess.BLOCKED
    assert definition.timeout_secs == provider.lifetime_s == 24 * 3600
    assert (definition.resources.memory_mb, definition.resources.memory_mb_max) == (128, 4096)


async def test_image_and_size_are_asked_for(server, provider):
    await provider.create(spec(image="example/tools:1", cpu=1.5, memory_mb=512))
    definition = server.created[0].definition
    assert server.images[definition.image_id][:2] == ["FROM example/tools:1", "ENTRYPOINT []"]
    assert definition.resources.milli_cpu == definition.resources.milli_cpu_max == 1500
    assert definition.resources.memory_mb == definition.resources.memory_mb_max == 512


@pytest.mark.parametrize(("network", "access"), [(True, "OPEN"), ((), "BLOCKED")])
async def test_network_on_and_no_domains(server, provider, network, access):
    await provider.create(spec(network=network))
    asked = server.created[0].definition.network_access.network_access_type
    assert asked == getattr(api.NetworkAccess, access)


async def test_domains_block_everything_else(server, provider):
    await provider.create(spec(network=("example.com", "*.example.org")))
    allowed, rest = server.created[0].definition.outbound_policy.routes
    assert list(allowed.tls.domains) == ["example.com", "*.example.org"]
    assert rest.any.redirect.HasField("block")


async def test_a_gpu_sandbox_lives_its_whole_life_on_the_older_calls(server, provider, relay):
    for _ in range(2):
        await provider.create(spec(gpu="A100:2"))
    assert await shell(provider, relay, "pwd") == "/workspace\n"
    assert [each.name for each in await provider.list()] == ["box"]
    await provider.destroy("box")

    (request,) = server.created
    gpu = request.definition.resources.gpu_config
    assert (gpu.gpu_type, gpu.count) == ("A100", 2)
    assert not [name for name in server.requests if name.endswith("V2")]
    assert server.running() == []


@pytest.mark.parametrize("gpu", [None, "T4"])
async def test_a_mounts_keys_go_to_the_mount_alone(server, provider, relay, gpu):
    mount = BucketMount("data/in", "bucket", "inputs/", True, R2, "auto", KEYS)
    await provider.create(spec(mounts=(mount,), gpu=gpu))

    request = server.created[0]
    (asked,) = request.definition.cloud_bucket_mounts
    assert (asked.mount_path, asked.key_prefix, asked.read_only) == ("/workspace/data/in", "inputs/", True)
    assert (asked.bucket_name, asked.bucket_endpoint_url, asked.bucket_type) == ("bucket", R2, asked.R2)
    if gpu:
        given = server.secrets[asked.credentials_secret_id]
    else:
        given = request.cloud_bucket_mount_credentials[asked.mount_path].contents
        assert not request.secret_sources
    assert dict(given) == {**KEYS, "AWS_REGION": "auto"}
    assert "bucket-" not in await shell(provider, relay, "env")


@pytest.mark.parametrize(
    ("config", "says"), [({"gpu": "Z9"}, "Unknown GPU type"), ({"image": UNSTARTABLE}, "could not start")]
)
async def test_what_modal_refuses_is_not_retried(provider, config, says):
    with pytest.raises(OutlastError, match=says):
        await provider.create(spec(**config))


def test_the_relays_command_fits_modals_limit_on_arguments():
    assert sum(map(len, relay_command())) <= 65_536


async def test_a_sweep_asks_for_a_sandboxs_tags_once(server, provider):
    await provider.create(spec())
    assert await provider.list() == await provider.list()
    assert server.requests["SandboxTagsGetV2"] == 1


def test_a_missing_token_names_the_fix(server):
    # In a process of its own, since the SDK keeps the client that it makes without a token.
    script = """
import asyncio
from outlast.sandboxes import open_provider
from outlast.core.settings import Settings
asyncio.run(open_provider("modal", Settings(), "ours").check())
"""
    env = {name: value for name, value in os.environ.items() if not name.startswith("MODAL_TOKEN")}
    result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert "OutlastError: Modal has no token that it accepts: run `modal token new`" in result.stderr
