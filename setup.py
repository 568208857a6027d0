"""Builds the top-level `backbones/`, `callbacks/` and `configs/` into the package. The rest is in pyproject.toml.

Their links in `src/geoscaffold/` are not used, since a zip download or a clone on Windows has plain files there.
"""

from pathlib import Path

from setuptools import find_namespace_packages, setup
from setuptools.command.build_py import build_py

TOP_LEVEL = ("backbones", "callbacks", "configs")


class BuildPy(build_py):
    """`package_dir` could say the same, but any folder named `geoscaffold` would then hide an editable install."""

    def get_package_dir(self, package: str) -> str:
        inner = package.split(".")[1:]
        return str(Path(*inner)) if inner and inner[0] in TOP_LEVEL else super().get_package_dir(package)


packages = {name for name in find_namespace_packages("src") if name.split(".")[0] == "geoscaffold"}
for folder in TOP_LEVEL:
    packages |= {f"geoscaffold.{folder}", *(f"geoscaffold.{folder}.{name}" for name in find_namespace_packages(folder))}

setup(packages=sorted(packages), package_dir={"": "src"}, cmdclass={"build_py": BuildPy})
