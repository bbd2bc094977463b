"""The wheels in dist/ work in new environments, which get the newest of their dependencies."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.network

ROOT = Path(__file__).resolve().parents[2]
SOURCES = [".gitignore", "LICENSE", "pyproject.toml", "docs/python.md", "proto", "client/python"]
MULTIPLY = """
import pathlib, sys
import gemmd, gemmd.v1.service_pb2_grpc
package = pathlib.Path(gemmd.__file__).parent
assert package.is_relative_to(sys.prefix)
assert (package / "py.typed").is_file() and (package / "v1/service.proto").is_file()
with gemmd.local() as gpu:
    print(gpu.matmul([[1, 2], [3, 4]], gpu.put([5, 6])), gpu.futures.add(1, 2).result())
"""
CALL_BLAS = """
import ctypes
import gemmd_server
blas = ctypes.CDLL(str(gemmd_server.BLAS_LIBRARY))
Four, real = ctypes.c_double * 4, ctypes.c_double
a, d = Four(1, 2, 3, 4), Four()
row_major, plain = 101, 111
blas.cblas_dgemm(row_major, plain, plain, 2, 2, 2, real(1), a, 2, a, 2, real(0), d, 2)
print(*d)
"""


def run(*command, **environment):
    """Runs outside the checkout, without its toolchain, and returns all that was printed."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command,
        env=inherited | {"PATH": os.defpath} | environment,
        cwd="/",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def new_environment(folder, *requirements):
    """Returns its folder of commands."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    run(*pip, "install", "--no-compile", *requirements, PATH=os.environ["PATH"])
    return folder / "bin"


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    """Those of an environment with both wheels."""
    [client] = ROOT.glob("dist/gemmd_client-*-py3-none-any.whl")
    [server] = ROOT.glob("dist/gemmd_server-*-py3-none-manylinux_*.whl")
    return new_environment(tmp_path_factory.mktemp("wheels"), client, server)


@pytest.fixture
def repository(tmp_path):
    """The client's sources as a git repository of their own, without anything generated."""
    folder = tmp_path / "repository"
    for source in SOURCES:
        (folder / source).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(
            ROOT / source, folder / source
        )
    git = [shutil.which("git"), "-C", folder, "-c", "user.name=test", "-c", "user.email=a@b.test"]
    for step in ("init -q", "add .", "commit -q --no-gpg-sign -m sources", "clean -qfdx"):
        run(*git, *step.split())
    return folder


def test_both_wheels_multiply(commands):
    assert run(commands / "python", "-I", "-c", MULTIPLY).endswith("[17 39] 3\n")


def test_a_client_from_git_multiplies_on_a_server_from_the_path(commands, repository, tmp_path):
    python = new_environment(tmp_path / "venv", f"git+{repository.as_uri()}") / "python"
    printed = run(python, "-I", "-c", MULTIPLY, PATH=f"{commands}:{os.defpath}")
    assert printed.endswith("[17 39] 3\n")


def test_gemmctl_and_the_blas_library_reach_the_server(commands):
    with_server = [ROOT / "scripts/with-server", commands / "gemmd"]
    assert '"instance_id"' in run(*with_server, commands / "gemmctl", "--json", "info")
    printed = run(
        *with_server, commands / "python", "-I", "-c", CALL_BLAS, GEMMD_BLAS_MIN_FLOPS="0"
    )
    assert "7.0 10.0 15.0 22.0\n" in printed
    assert "gemmd_blas" not in printed  # It warns when it falls back to a local BLAS.


def test_the_programs_take_only_glibc_from_the_host(commands):
    [package] = commands.parent.glob("lib/*/site-packages/gemmd_server")
    lines = run("ldd", *package.glob("bin/*"), *package.glob("lib/libgemmd*")).splitlines()
    outside = {line.split()[0] for line in lines if "=>" in line and str(package) not in line}
    assert outside <= {"libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"}


def test_the_server_comes_with_the_licenses_of_its_libraries_and_headers(commands):
    [folder] = commands.parent.glob("lib/*/site-packages/gemmd_server/third-party")
    packages = {path.relative_to(folder).parts[0] for path in folder.glob("*/*")}
    assert packages >= {"libgrpc", "openssl", "libopenblas", "libstdcxx", "cuda-cudart_linux-64"}
    assert packages >= {"cli11", "nlohmann_json", "cpp-httplib", "cutlass", "cuda-cccl_linux-64"}
    assert not packages & {"gtest", "libcublas"}
    assert (folder / "libopenblas/lapack-netlib/LICENSE").is_file()


def test_the_server_prefers_the_cublas_of_nvidias_wheel(commands, tmp_path):
    """Without a GPU the server never asks for it, so this has the loader search on its behalf."""
    [installed] = commands.parent.glob("lib/*/site-packages/gemmd_server")
    package = shutil.copytree(installed, tmp_path / "gemmd_server", copy_function=os.link)
    name, in_wheel, elsewhere = (
        "libcublasLt.so.13",
        tmp_path / "nvidia/cu13/lib",
        tmp_path / "other",
    )
    for folder in (in_wheel, elsewhere):
        folder.mkdir(parents=True)
        shutil.copy(package / "lib/libgemmd_blas.so", folder / name)  # Any library will do.
    loader = {"LD_TRACE_LOADED_OBJECTS": "1", "LD_PRELOAD": name, "LD_LIBRARY_PATH": str(elsewhere)}
    lines = run(package / "bin/gemmd", **loader).splitlines()
    [found] = (line.split()[2] for line in lines if line.split()[0] == name)
    assert Path(found).samefile(in_wheel / name)
