"""Builds the Dockerfile with buildah on a base from debootstrap, and runs the image.

Neither takes a daemon or a registry. A container has only a loopback interface, a read-only root,
and the server as its process 1.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from chart import EVERY_FEATURE, Pod, render
from programs import ROOT, CommandError, Server, background, run
from site_files import PRODUCT, client_environment, write_matrix

pytestmark = pytest.mark.slow

HOUR = 3600


class Image:
    def __init__(self, root, config):
        self.root = root
        self.config = config
        user, group = config["User"].split(":")
        self.as_user = ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"]
        self.as_user += ["--no-new-privs", "env", "--ignore-environment", *config["Env"]]

    def command(self, *arguments, mounts=()):
        """Runs the entry point. `mounts` holds bwrap's options."""
        for target in mounts[2::3]:
            (self.root / target.lstrip("/")).mkdir(parents=True, exist_ok=True)
        return [
            *("bwrap", "--ro-bind", self.root, "/", "--proc", "/proc", "--dev", "/dev", *mounts),
            *("--unshare-net", "--unshare-pid", "--as-pid-1"),
            *(*self.as_user, *self.config["Entrypoint"], *arguments),
        ]

    @contextlib.contextmanager
    def start(self, *arguments, mounts):
        with background(*self.command(*arguments, mounts=mounts), stdout=subprocess.PIPE) as bwrap:
            children = Path(f"/proc/{bwrap.pid}/task/{bwrap.pid}/children")
            try:
                Server(bwrap)
                yield Container(self, bwrap, int(children.read_text()))
            finally:
                if bwrap.poll() is None:
                    for pid in children.read_text().split():
                        os.kill(int(pid), signal.SIGKILL)


class Container:
    def __init__(self, image, bwrap, pid):
        self._image, self._bwrap, self.pid = image, bwrap, pid

    def execute(self, *command, env=None):
        settings = [f"{name}={value}" for name, value in (env or {}).items()]
        enter = ["nsenter", f"--target={self.pid}", "--mount", "--net", "--pid", "--root", "--wd"]
        return run(*enter, *self._image.as_user, *settings, *command)

    def gemmctl(self, *arguments, env=None):
        return json.loads(self.execute("gemmctl", "--json", *arguments, env=env))

    def check_health(self, *arguments):
        kind, *command = self._image.config["Healthcheck"]["Test"]
        assert kind == "CMD"
        self.execute(*command, *arguments)

    def stop(self):
        os.kill(self.pid, signal.SIGTERM)
        return self._bwrap.wait(timeout=60)


def debian(cache):
    base = cache / "debian-12"
    if not base.exists():
        part = base.with_suffix(".part")
        shutil.rmtree(part, ignore_errors=True)
        run("debootstrap", "--variant=minbase", "bookworm", part, timeout=HOUR)
        part.rename(base)
    return base


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    missing = [
        tool for tool in ("buildah", "debootstrap", "bwrap", "curl") if not shutil.which(tool)
    ]
    assert not missing, "install buildah, debootstrap, bubblewrap and curl"
    assert os.geteuid() == 0, "building and running the image takes root"
    cache = Path(os.environ["GEMMD_CACHE"])
    store = tmp_path_factory.mktemp("images")

    def buildah(*arguments):
        storage = ["--storage-driver=vfs", f"--root={store}/root", f"--runroot={store}/run"]
        env = {"BUILDAH_ISOLATION": "chroot", "TMPDIR": str(store)}
        return run("buildah", *storage, *arguments, env=env, timeout=HOUR).strip()

    try:
        scratch = buildah("from", "scratch")
        buildah("add", scratch, debian(cache), "/")
        buildah("commit", "--rm", scratch, "localhost/debian")
        # With this checkout's toolchain and compiler cache, only the kernels are compiled. The
        # cache's keys include the locale.
        locale = [f"{k}={v}" for k, v in os.environ.items() if re.fullmatch(r"LANG|LC_\w+", k)]
        buildah(
            *("build", "--pull-never", "--format=docker", "--tag=localhost/gemmd"),
            "--build-arg=BUILD_IMAGE=localhost/debian",
            "--build-arg=RUNTIME_IMAGE=localhost/debian",
            f"--build-arg=MAKE_ARGS={' '.join(locale)}",
            *(f"--volume={cache}:{cache}", f"--build-arg=CACHE={cache}", ROOT),
        )
        config = json.loads(buildah("inspect", "localhost/gemmd"))["Docker"]["config"]
        yield Image(
            Path(buildah("mount", buildah("from", "--pull-never", "localhost/gemmd"))), config
        )
    finally:
        shutil.rmtree(store)


def test_multiplies_as_an_unprivileged_process_1_and_stops_on_sigterm(image, site, tmp_path):
    folder = shutil.copytree(site / "client", tmp_path / "client")
    write_matrix(folder / "w.safetensors", "w", [[5, 7], [6, 8]])
    flags = ["--backend=cpu", "--allow_unauthenticated"]
    with image.start(*flags, mounts=["--ro-bind", folder, "/client"]) as container:
        assert container.execute("cat", "/proc/1/comm") == "gemmd\n"
        assert container.execute("stat", "--format=%u", "/proc/1") != "0\n"
        container.check_health()
        with pytest.raises(CommandError):
            container.check_health("1")
        # 127.0.0.2 reaches only a server that listens on every interface.
        operands = ["/client/x.safetensors", "/client/w.safetensors"]
        product = container.gemmctl("--server=127.0.0.2:50051", "matmul", *operands)
        assert product["values"] == PRODUCT
        assert container.stop() == 0


def test_runs_the_charts_pod(image, site, tmp_path):
    pod = Pod(render(*EVERY_FEATURE, "--set", "backend=cpu"))
    identity = pod.spec["securityContext"]
    assert image.config["User"] == f"{identity['runAsUser']}:{identity['runAsGroup']}"
    mounts = ["--ro-bind", site / "client", "/client"]
    for mount in pod.mount(site, tmp_path):
        path = mount["mountPath"]
        mounts += ["--ro-bind" if mount.get("readOnly") else "--bind", f"{tmp_path}{path}", path]
    run("chgrp", "--recursive", identity["fsGroup"], tmp_path)

    ip = "127.0.0.2"
    address = f"{ip}:{pod.port('grpc')}"
    client = client_environment("/client") | {"GEMMD_SERVER": address}
    with image.start(*pod.arguments(ip), mounts=mounts) as container:
        container.check_health()
        for port, path in pod.probes():
            in_network = ["nsenter", f"--target={container.pid}", "--net"]
            run(*in_network, "curl", "--noproxy", "*", "--fail", f"http://{ip}:{port}{path}")
        assert container.gemmctl("info", env=client)["direct_address"] == address
        product = container.gemmctl("matmul", "/client/x.safetensors", "@w", env=client)
        assert product["values"] == PRODUCT
        assert container.stop() == 0


def test_does_not_fall_back_to_the_cpu(image):
    with pytest.raises(CommandError, match=r"gemmd: .*(GPU|CUDA|driver)"):
        run(*image.command("--allow_unauthenticated"))


def test_does_not_serve_everybody_unless_told_to(image):
    with pytest.raises(CommandError, match="--allow_unauthenticated"):
        run(*image.command("--backend=cpu"))


def test_holds_only_what_runs(image):
    base = debian(Path(os.environ["GEMMD_CACHE"]))
    files = (path.relative_to(image.root) for path in image.root.rglob("*") if path.is_file())
    added = {str(path) for path in files if not os.path.lexists(base / path)}
    libraries = {path for path in added if re.fullmatch(r"opt/gemmd/lib/lib[^/]+\.so[.\d]*", path)}
    assert {"opt/gemmd/lib/libcublasLt.so.13", "opt/gemmd/lib/libgemmd_blas.so"} <= libraries
    programs = ("gemmd", "gemmctl", "gemmd-blas-agent", "gemmd-healthcheck")
    others = {"opt/gemmd/LICENSE", "opt/gemmd/README.md"}
    licenses = {path for path in added if path.startswith("opt/gemmd/third-party/")}
    assert "opt/gemmd/third-party/libcublas/LICENSE" in licenses
    assert added - libraries - licenses == {f"opt/gemmd/bin/{name}" for name in programs} | others


def test_has_code_for_ampere_to_blackwell_and_ptx_for_newer_gpus(image):
    [kernels] = image.root.glob("opt/gemmd/lib/libgemmd_kernels.so*")

    def targets(option):
        return set(re.findall(r"sm_\w+", run("cuobjdump", option, kernels)))

    assert targets("--list-elf") == {"sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"}
    assert targets("--list-ptx") == {"sm_80"}
