"""Every name that the release in $GEMMD_RELEASE gave its users is still there."""

import http.client
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import signatures

import gemmd
from servers import Server

RELEASE = Path(os.environ["GEMMD_RELEASE"])
BIN = Path(os.environ["GEMMD_TEST_SERVER"]).parent


def in_release(pattern: str, files: str) -> list:
    found = re.findall(pattern, "".join(file.read_text() for file in RELEASE.glob(files)))
    assert found, f"the release has no {pattern} in {files}"
    return found


def options_of(program: str, *command: str) -> set[str]:
    # Abseil exits with 1 after its help.
    run = subprocess.run(
        [BIN / program, *command, "--help"], capture_output=True, text=True, check=False
    )
    # An option starts its line, or follows its short form or its opposite.
    return set(re.findall(r"(?m)(?:^ +|, *)--([\w-]+)", run.stdout))


def test_the_server_has_its_flags() -> None:
    flags = in_release(r"ABSL_FLAG\(\s*[\w:<>]+,\s*(\w+)", "server/**/*.cc")
    assert set(flags) - options_of("gemmd") == set()


def test_gemmctl_has_its_commands_and_options() -> None:
    source = "client/cli/main.cc"
    commands = in_release(r'(?:\bapp, |add_subcommand\()"(\w+)"', source)
    for command in commands:
        usage = subprocess.check_output([BIN / "gemmctl", command, "--help"], text=True)
        assert re.search(rf"{command} \[OPTIONS\]", usage)
    known = options_of("gemmctl").union(*(options_of("gemmctl", each) for each in commands))
    assert set(in_release(r'[",!]--([\w-]+)[",]', source)) - known == set()


def test_metrics_keep_their_names_types_and_labels() -> None:
    with Server() as server, gemmd.connect(server.address) as gpu:
        gpu.matmul([[1.0]], [[2.0]])
        connection = http.client.HTTPConnection(server._metrics_address, timeout=30)
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    for name, kind, labels in in_release(r"\| `(gemmd_\w+)` \| (\w+) \|(.*?)\|", "docs/metrics.md"):
        assert f"# TYPE {name} {kind}\n" in text
        for label in re.findall(r"\w+", labels):
            assert re.search(rf"(?m)^{name}\w*\{{(.*,)?{label}=", text), f"{name} lacks {label}"


def test_the_client_library_keeps_its_soname() -> None:
    dynamic = subprocess.check_output(["readelf", "-d", BIN.parent / "lib/libgemmd_client.so"])
    assert b"soname: [libgemmd_client.so.0.1]" in dynamic


def test_python_keeps_its_names_and_arguments() -> None:
    environment = os.environ | {"PYTHONPATH": str(RELEASE / "client/python")}
    old = json.loads(
        subprocess.check_output([sys.executable, signatures.__file__], env=environment)
    )
    new = dict(signatures.public_names())
    assert old.keys() - new.keys() == set()
    for name, before in old.items():
        now = new[name]
        assert {p["name"] for p in before} <= {p["name"] for p in now}, name
        required = {p["name"] for p in before if p["required"]}
        assert {p["name"] for p in now if p["required"]} <= required, name
        order = [p["name"] for p in before if p["by_position"]]
        assert [p["name"] for p in now if p["by_position"]][: len(order)] == order, name
