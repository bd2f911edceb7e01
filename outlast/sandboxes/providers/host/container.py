"""How a Docker sandbox's container is built: made, started, checked and given its firewall."""

import inspect
import io
import json
import tarfile
from contextlib import suppress
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from docker import APIClient
from docker.errors import APIError, ImageNotFound, NotFound
from docker.types import Mount

from outlast.core.errors import Outage, OutlastError
from outlast.guest.wire import DISK_LIMIT_MARK
from outlast.sandboxes.network.policy import Policy
from outlast.sandboxes.network.protocol import RESOLVER_ADDRESS
from outlast.sandboxes.network.proxy.bridge import HAND_OVER_SOCKET
from outlast.sandboxes.provider import SHOWN_PROGRAMS, WORKSPACE, SandboxSpec
from outlast.sandboxes.providers.host import buckets, firewall, interception, limits
from outlast.sandboxes.providers.host.direct_route import firewall_rules

PYTHON = "python3"
GUEST_STATE = "/var/lib/outlast"
USER = 65534
NETWORK = "outlast"
_HOME = "/home/agent"
_CONFLICT = 409

_RUN_SCRIPTS = """import json, sys
for sys.argv in json.loads(sys.argv[1]):
    exec(sys.argv[0], {"__name__": "__main__"})
"""
_DESCRIBE = (
    "import sys; print(sys.version_info >= (3, 8), open('/proc/self/mounts').read().count(' fuse.rclone '))"
)


def build(
    api: APIClient, name: str, image: str, spec: SandboxSpec, labels: dict[str, str], mounts: Path
) -> None:
    """Make and start the container. Each step can be repeated, so this can finish another worker's start."""
    fetch(api, image)
    try:
        api.create_container(
            image,
            name=name,
            entrypoint=_first_process(spec),
            user=f"{USER}:{USER}",
            hostname="sandbox",
            environment={"HOME": _HOME},
            labels=labels,
            healthcheck={"test": ["NONE"]},
            host_config=_host_config(api, spec, mounts),
            use_config_proxy=False,  # The worker's proxy address may hold a password.
        )
    except APIError as error:
        if error.status_code != _CONFLICT:
            raise
    api.put_archive(name, "/", _own_files(spec, _passwd(api, name) if spec.policy else None))
    _start(api, name, image, len(spec.mounts))


def set_up_network(api: APIClient, name: str, image: str, labels: dict[str, str], policy: Policy) -> None:
    """Set up the network from a helper container, so that the sandbox never has the right to undo it."""
    if policy.is_open:
        # Allow DNS to any address: the engine queries its name servers from inside the container, and does
        # not say which they are.
        rules = firewall_rules(policy, resolvers="0.0.0.0/0")
        resolver, filtering = [], ["apply", json.dumps(rules)]
    else:
        resolver, filtering = [str(part) for part in RESOLVER_ADDRESS], ["confine", RESOLVER_ADDRESS[0]]
    _run_beside(api, name, image, labels, {interception: [HAND_OVER_SOCKET, *resolver], firewall: filtering})


def _first_process(spec: SandboxSpec) -> list[str]:
    source, mark = Path(limits.__file__).read_text(), f"{GUEST_STATE}/{DISK_LIMIT_MARK}"
    writable = [WORKSPACE, _HOME, GUEST_STATE, "/tmp", "/var/tmp"]
    return [PYTHON, "-I", "-S", "-c", source, str(spec.disk_bytes), mark, *writable]


def fetch(api: APIClient, image: str) -> None:
    with suppress(ImageNotFound):
        api.inspect_image(image)
        return
    try:
        for event in api.pull(image, stream=True, decode=True):
            if "error" in event:
                raise Outage("image_pull", f"cannot pull the image {image}: {event['error']}")
    except APIError as error:
        if error.is_client_error() or "denied" in error.explanation or "unauthorized" in error.explanation:
            raise OutlastError(
                "bad_image",
                f"cannot pull the image {image} ({error.explanation}): check its name and `docker login`",
            ) from None
        raise Outage("image_pull", f"cannot pull the image {image}: {error.explanation}") from None


def _host_config(api: APIClient, spec: SandboxSpec, mounts: Path) -> Any:
    config = spec.config
    memory = config.memory_mb * 2**20
    # The proxy answers for every name, and its bridge listens on the listed hosts' own ports.
    behind_proxy = {
        "dns": [RESOLVER_ADDRESS[0]],
        "dns_search": ["."],
        "sysctls": {"net.ipv4.ip_unprivileged_port_start": "0"},
    }
    return api.create_host_config(
        **(behind_proxy if spec.policy and not spec.is_open else {}),
        cap_drop=["ALL"],
        security_opt=["no-new-privileges"],
        network_mode=_network(api) if spec.is_open else "none",
        mem_limit=memory,
        memswap_limit=memory,
        shm_size=memory // 4,
        pids_limit=config.max_processes,
        nano_cpus=int(config.cpu * 1e9) if config.cpu else None,
        mounts=[
            Mount(f"{WORKSPACE}/{mount.path}", str(buckets.point(mounts, index)), "bind", mount.read_only)
            for index, mount in enumerate(spec.mounts)
        ]
        + [
            Mount(f"{SHOWN_PROGRAMS}/{each.name}", str(each), "bind", read_only=True)
            for each in spec.programs
        ],
    )


def _network(api: APIClient) -> str:
    """A bridge of our own, on which sandboxes reach neither each other nor other containers."""
    try:
        api.inspect_network(NETWORK)
    except NotFound:
        try:
            api.create_network(
                NETWORK, options={"com.docker.network.bridge.enable_icc": "false"}, check_duplicate=True
            )
        except APIError as error:
            if error.status_code != _CONFLICT:
                raise OutlastError(
                    "no_network",
                    f"Docker cannot make an isolated network ({error.explanation}): turn iptables on",
                ) from None
    return NETWORK


def _passwd(api: APIClient, name: str) -> bytes:
    """The image's /etc/passwd, with the sandbox user's home set. ssh reads that, and ignores `HOME`."""
    lines: list[bytes] = []
    with suppress(NotFound):
        chunks, _ = api.get_archive(name, "/etc/passwd")
        with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as tar:
            [entry] = tar.getmembers()[:1]
            if entry.isfile() and (file := tar.extractfile(entry)):
                lines = file.read().splitlines()
    others = [line for line in lines if line.split(b":")[2:3] != [b"%d" % USER]]
    return b"\n".join([*others, f"nobody:x:{USER}:{USER}::{_HOME}:/bin/sh\n".encode()])


def _own_files(spec: SandboxSpec, passwd: bytes | None) -> bytes:
    """An archive that gives the sandbox's user its directories, which it has no right to make."""
    above_mounts = {above for mount in spec.mounts for above in PurePosixPath(mount.path).parents[:-1]}
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path in (
            WORKSPACE,
            GUEST_STATE,
            _HOME,
            *sorted(f"{WORKSPACE}/{above}" for above in above_mounts),
        ):
            entry = tarfile.TarInfo(path.lstrip("/"))
            entry.type, entry.mode, entry.uid, entry.gid = tarfile.DIRTYPE, 0o755, USER, USER
            tar.addfile(entry)
        if passwd:
            entry = tarfile.TarInfo("etc/passwd")
            entry.size = len(passwd)
            tar.addfile(entry, io.BytesIO(passwd))
    return archive.getvalue()


def _start(api: APIClient, name: str, image: str, mounts: int) -> None:
    no_python = OutlastError(
        "bad_image", f"the image {image} has no `{PYTHON}` 3.8 or later on its PATH: add one"
    )
    try:
        api.start(name)
    except APIError as error:
        if PYTHON in error.explanation:
            raise no_python from None
        raise
    described = api.exec_start(
        api.exec_create(name, [PYTHON, "-I", "-S", "-c", _DESCRIBE], stderr=False)
    ).split()
    if described[:1] == [b"False"]:
        raise no_python
    if described[:1] != [b"True"]:
        raise OutlastError(
            "bad_image", f"`{PYTHON}` of the image {image} does not run as an unprivileged user"
        )
    if int(described[1]) < mounts:
        raise OutlastError(
            "bad_mount", "Docker does not see the worker's mounts: run the worker on the engine's machine"
        )


def _run_beside(
    api: APIClient, name: str, image: str, labels: dict[str, str], scripts: dict[ModuleType, list[str]]
) -> None:
    """Run each script with its arguments, and with rights over the network of the container `name`."""
    runs = [[inspect.getsource(script), *arguments] for script, arguments in scripts.items()]
    helper = api.create_container(
        image,
        entrypoint=[PYTHON, "-I", "-S", "-c", _RUN_SCRIPTS, json.dumps(runs)],
        user="0",
        labels=labels,
        use_config_proxy=False,
        host_config=api.create_host_config(
            network_mode=f"container:{name}",
            cap_drop=["ALL"],
            cap_add=["NET_ADMIN", "NET_RAW", "NET_BIND_SERVICE"],
            read_only=True,
        ),
    )
    try:
        api.start(helper)
        if api.wait(helper, timeout=api.timeout)["StatusCode"]:
            cause = api.logs(helper, tail=1).decode(errors="replace").strip()
            if "did not start" in cause:
                raise Outage("sandbox_start", cause)
            raise OutlastError("no_network", f"cannot set up a container's network: {cause}")
    finally:
        api.remove_container(helper, v=True, force=True)
