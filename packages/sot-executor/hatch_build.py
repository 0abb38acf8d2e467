"""Hatchling's hooks: the build of sot-executor's C extension, and the dependencies of sot and sot-executor.

No index has our packages, and one has a stranger's `sot`. So a build from a clone names each by its folder.
A release must not record the builder's folders: with BUILD_SOT_RELEASE=1 the version ranges stay as written.
"""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet


class Runtime(BuildHookInterface[Any]):
    """Compiles `sot_executor.paddle_abi._native`: into the wheel, or beside its sources for an editable install."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Called by hatchling before it builds a wheel."""
        from setuptools import Distribution, Extension  # the build of sot itself has no setuptools

        sources = sorted(map(str, Path(self.root, "src/sot_executor/paddle_abi/csrc").glob("*.c")))
        flags = ["-std=c11", "-O3", "-Wall", "-Wextra", "-fexceptions", "-fvisibility=hidden"]
        extension = Extension("sot_executor.paddle_abi._native", sources, extra_compile_args=flags)
        self._scratch = tempfile.TemporaryDirectory()  # goes with the hook, after the wheel has been written
        build = Distribution({"ext_modules": [extension]}).get_command_obj("build_ext")
        build.build_temp, build.force = self._scratch.name, True
        build.build_lib = str(Path(self.root, "src")) if version == "editable" else self._scratch.name
        build.ensure_finalized()
        build.run()
        build_data.update(pure_python=False, infer_tag=True)
        if version == "editable":  # hatchling would tag it for any Python, and uv would reuse it for another
            builder: Any = self.build_config.builder
            builder.get_default_tag = builder.get_best_matching_tag
        else:
            (built,) = build.get_outputs()
            build_data["force_include"][built] = str(Path(built).relative_to(build.build_lib))


class LocalDependencies(MetadataHookInterface):
    """Fills in the dependencies from the hook's own table in pyproject.toml."""

    def update(self, metadata: dict[str, Any]) -> None:
        """Called by hatchling with the `project` table."""
        metadata["dependencies"] = self._located(self.config["dependencies"])
        if extras := self.config.get("optional-dependencies"):
            metadata["optional-dependencies"] = {name: self._located(wanted) for name, wanted in extras.items()}

    def _located(self, dependencies: list[str]) -> list[str]:
        if os.environ.get("BUILD_SOT_RELEASE") == "1":
            return dependencies
        requirements = [Requirement(dependency) for dependency in dependencies]
        for requirement in requirements:
            if requirement.name.startswith("sot-"):
                folder = Path(self.root, self.config["packages"], requirement.name).resolve()
                if not folder.is_dir():
                    raise FileNotFoundError(f"{folder} is missing: build from a clone of the whole repository")
                requirement.specifier, requirement.url = SpecifierSet(), folder.as_uri()
        return list(map(str, requirements))
