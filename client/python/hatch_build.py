"""Generates the gRPC stubs from proto/: as a hook of every build, or when run as a script.

The stubs are never committed, so they cannot drift from the API.
"""

import importlib.resources
import shutil
from pathlib import Path
from typing import Any

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_SOURCES = Path(__file__).resolve().parent
_PROTO = _SOURCES.parents[1] / "proto"
_GENERATED = ("gemmd/v1", "gemmd/wire", "gemmd/wire/v1")


def generate() -> None:
    """Writes `gemmd.v1` and `gemmd.wire.v1` beside the package's sources, with the .proto files."""
    for package in _GENERATED:
        shutil.rmtree(_SOURCES / package, ignore_errors=True)
        (_SOURCES / package).mkdir()
        (_SOURCES / package / "__init__.py").touch()
    shutil.copytree(_PROTO / "gemmd", _SOURCES / "gemmd", dirs_exist_ok=True)
    well_known = importlib.resources.files("grpc_tools") / "_proto"
    messages = [f"--python_out={_SOURCES}", f"--pyi_out={_SOURCES}", *_PROTO.rglob("*.proto")]
    service = [f"--grpc_python_out={_SOURCES}", _PROTO / "gemmd/v1/service.proto"]
    for arguments in (messages, service):
        if protoc.main(["protoc", f"-I{_PROTO}", f"-I{well_known}", *map(str, arguments)]):
            raise RuntimeError(f"protoc failed on the files in {_PROTO}")


class StubsHook(BuildHookInterface[Any]):
    """Puts fresh stubs in the wheel."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Runs before Hatchling collects the files."""
        generate()
        build_data["artifacts"] += [f"client/python/{package}" for package in _GENERATED]


if __name__ == "__main__":
    generate()
