"""What must hold for every package. The `packaging` nox session checks the built distributions."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = sorted(folder.name for folder in (ROOT / "packages").glob("sot-*"))


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_carries_the_projects_licence(package):
    assert (ROOT / "packages" / package / "LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()


@pytest.mark.parametrize("package", PACKAGES)
def test_a_packages_readme_examples_run(package, tmp_path):
    readme = (ROOT / "packages" / package / "README.md").read_text(encoding="utf-8")
    examples = re.findall(r"^```python\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)
    assert examples
    (tmp_path / "example.py").write_text("\n".join(examples), encoding="utf-8")
    result = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
