"""A hatchling metadata hook for sot and sot-executor, the two packages that depend on others of ours.

No index has our packages, and one has a stranger's `sot`. So a build from a clone names each by its folder.
A release must not record the builder's folders: with BUILD_SOT_RELEASE=1 the version ranges stay as written.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet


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
