"""`pip install` from a local index: in a sandbox through its proxy, and on the host without one."""

import asyncio
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from statistics import median

import pip

from benchmarks.contenders import Outlast
from benchmarks.model import Job
from benchmarks.results import Result, duration, size, target, times
from benchmarks.rig import Rig
from tests.support.django_source import django_source
from tests.support.servers import free_port

INDEX_HOST = "127.0.0.2"
"""On loopback, but not the address that means the sandbox itself."""
SERVER = f"""
import functools, http.server as http, sys
handler = functools.partial(http.SimpleHTTPRequestHandler, directory=sys.argv[2])
with http.ThreadingHTTPServer(("{INDEX_HOST}", int(sys.argv[1])), handler) as server:
    print("Serving", flush=True)
    server.serve_forever()
"""
LIBRARY_BYTES = 8 * 2**20
INSTALL = (
    "set -e; site=$(mktemp -d); began=$(date +%s%N); "
    "PYTHONDONTWRITEBYTECODE=1 /usr/bin/python3 pip --isolated --disable-pip-version-check install --quiet "
    "--no-cache-dir --no-compile --no-index --trusted-host {index} --find-links http://{index}/ "
    "--target $site {names} >&2; echo $(( $(date +%s%N) - began )); rm -r $site"
)


def build_wheel(folder: Path, name: str) -> None:
    """Like most large packages: some Python, and a library that does not compress."""
    modules, info = django_source().root / "django" / "db", f"{name}-1.dist-info"
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
        for module in modules.rglob("*.py"):
            wheel.write(module, name / module.relative_to(modules), zipfile.ZIP_DEFLATED)
        wheel.writestr(f"{name}/library.so", os.urandom(LIBRARY_BYTES))
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


async def run(rig: Rig) -> Result:
    (count, rounds), wheels, tools = (
        rig.scale((25, 3), quick=(2, 1)),
        rig.new_directory(),
        rig.new_directory(),
    )
    names = [f"package{number}" for number in range(count)]
    for name in names:
        build_wheel(wheels, name)
    shutil.copytree(Path(pip.__file__).parent, tools / "pip", ignore=shutil.ignore_patterns("__pycache__"))
    port = free_port()
    await rig.start([sys.executable, "-c", SERVER, str(port), wheels])

    class Online(Outlast):
        hosts = f"{INDEX_HOST}:{port}"

    outlast, script = await Online.warmed_up(rig), INSTALL.format(index=Online.hosts, names=" ".join(names))
    direct, proxied = [], []
    for _ in range(rounds):
        printed = await asyncio.to_thread(
            subprocess.check_output,
            ["bash", "-c", script],
            cwd=tools,
            env={"PATH": os.defpath},
            stderr=subprocess.DEVNULL,
        )
        direct.append(int(printed) / 1e9)
        proxied.append(int(await outlast.run(Job(pairs=1, commands=[script]), files=[tools / "pip"])) / 1e9)

    ratio, total = median(proxied) / median(direct), sum(wheel.stat().st_size for wheel in wheels.iterdir())
    return Result(
        table=[
            [f"{count} wheels, {size(total)}", "Time"],
            ["In a sandbox, through its proxy", duration(median(proxied))],
            ["On the host", duration(median(direct))],
        ],
        targets=[target("A large install through the proxy", "1.2x without it", times(ratio), ratio <= 1.2)],
    )
