"""The wheel holds everything that a checkout runs."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
BUILD = "from setuptools import build_meta; build_meta.build_wheel('dist')"


def test_the_wheel_holds_every_source_file(tmp_path):
    expected = set()
    for folder in ("pypto_ops", "csrc", "kernels"):
        ignore = shutil.ignore_patterns("__pycache__")
        copy = shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True, ignore=ignore)
        prefix = "" if folder == "pypto_ops" else "pypto_ops/"
        files = [path for path in copy.rglob("*") if path.is_file()]
        assert files
        expected |= {f"{prefix}{file.relative_to(tmp_path)}" for file in files}
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)

    result = subprocess.run([sys.executable, "-c", BUILD], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    (wheel,) = (tmp_path / "dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("pypto_ops/")} == expected
