"""Tells setuptools to take the workflows, the activities and the entry points from the top level.

They are linked into `outlast/`. But with `core.symlinks=false`, as on Windows, git writes each link as a text
file that holds its target, so a build must not go through the links. Only the build imports this module.
"""

from typing import Any

from setuptools import find_packages
from setuptools.command.build_py import build_py

PACKAGES = ("workflows", "activities")
MODULES = ("starter", "worker")


class BuildPy(build_py):  # type: ignore[misc]
    def finalize_options(self) -> None:
        super().finalize_options()
        linked = find_packages(include=[f"{name}*" for name in PACKAGES])
        self.packages: list[str] = sorted({*self.packages, *(f"outlast.{name}" for name in linked)})
        self.package_dir: dict[str, str] = self.package_dir | {f"outlast.{name}": name for name in PACKAGES}

    def find_package_modules(self, package: str, package_dir: str) -> list[Any]:
        found = {module: path for _, module, path in super().find_package_modules(package, package_dir)}
        if package == "outlast":
            found |= {name: f"{name}.py" for name in MODULES}
        return [(package, module, path) for module, path in found.items()]
