"""Marks the server's wheel with the platform that its programs need."""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PlatformHook(BuildHookInterface[Any]):
    """Any Python will do. The glibc is that of the sysroot in environment.yml."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Runs before Hatchling collects the files."""
        build_data.update(pure_python=False, tag="py3-none-manylinux_2_28_x86_64")
