"""The package installs into new environments, which get the newest of its dependencies."""

import os
import shutil
import subprocess
import sys

import pytest

from servers import ROOT

pytestmark = pytest.mark.network

SOURCES = [".gitignore", "LICENSE", "pyproject.toml", "docs/python.md", "proto", "client/python"]
USE = """
import importlib.resources, sys
import gemmd, gemmd.v1.service_pb2_grpc
assert gemmd.__file__.startswith(sys.prefix)
assert (importlib.resources.files(gemmd) / "py.typed").is_file()
with gemmd.connect(sys.argv[1]) as gpu:
    print(gpu.matmul([[1, 2], [3, 4]], gpu.put([5, 6])), gpu.futures.add(1, 2).result())
"""


def run(*command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output(command, env=environment, text=True, timeout=600)


@pytest.fixture
def repository(tmp_path):
    """The package's sources as a git repository of their own, without anything generated."""
    folder = tmp_path / "repository"
    for source in SOURCES:
        (folder / source).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(
            ROOT / source, folder / source
        )
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in ("init -q", "add .", "commit -q --no-gpg-sign -m sources", "clean -qfdx"):
        run(*git, *step.split())
    return folder


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_installs_and_multiplies(server, repository, tmp_path, form):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    requirement = f"git+{repository.as_uri()}"
    if form == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
        (requirement,) = tmp_path.glob("gemmd-*-py3-none-any.whl")
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(*pip, "--python", python, "install", "--no-compile", requirement)
    assert run(python, "-I", "-c", USE, server.address) == "[17 39] 3\n"
