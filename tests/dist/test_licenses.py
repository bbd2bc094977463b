"""scripts/licenses, on small conda environments that the tests make up."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "scripts/licenses"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


class Environment:
    def __init__(self, folder):
        self.prefix, self.cache, self.output = folder / "an env", folder / "pkgs", folder / "out"

    def install(self, name, files, texts, spdx="MIT", indent=2):
        package = self.cache / f"{name}-1.0-h0_0"
        write(package / "info/index.json", "{}")
        for text in texts:
            write(package / "info/licenses" / text, f"{text} of {name}")
        for file in files:
            write(self.prefix / file, file)
        record = {"extracted_package_dir": str(package), "files": files, "license": spdx}
        write(self.prefix / f"conda-meta/{package.name}.json", json.dumps(record, indent=indent))

    def collect(self, *files):
        """Returns the texts by their paths."""
        listed = "".join(f"{self.prefix / file}\n" for file in files)
        command = [SCRIPT, "collect", self.prefix, self.output]
        done = subprocess.run(command, input=listed, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(done.stderr)
        texts = (path for path in self.output.glob("*/**/*") if path.is_file())
        return {str(path.relative_to(self.output)): path.read_text() for path in texts}


@pytest.fixture
def env(tmp_path):
    made = Environment(tmp_path)
    made.install("lib-a", ["lib/liba.so.1.0"], ["LICENSE", "vendored/COPYING"], "Zlib AND MIT")
    made.install("lib-a-dev", ["lib/liba.so.1"], ["LICENSE"])
    made.install("headers", ["include/h.h"], ["LICENSE"], indent=None)
    (made.prefix / "lib/liba.so.1").unlink()
    (made.prefix / "lib/liba.so.1").symlink_to("liba.so.1.0")
    return made


def test_collects_every_text_of_the_packages_that_hold_the_files(env):
    assert env.collect("lib/./liba.so.1", "include/h.h", __file__) == {
        "lib-a/LICENSE": "LICENSE of lib-a",
        "lib-a/vendored/COPYING": "vendored/COPYING of lib-a",
        "headers/LICENSE": "LICENSE of headers",
    }
    index = [line.split(None, 1) for line in (env.output / "README").read_text().splitlines()]
    assert index[-2:] == [["headers-1.0-h0_0", "MIT"], ["lib-a-1.0-h0_0", "Zlib AND MIT"]]


def test_saved_texts_outlast_the_package_cache(env):
    subprocess.run([SCRIPT, "save", env.prefix], check=True)
    shutil.rmtree(env.cache)
    assert env.collect("include/h.h") == {"headers/LICENSE": "LICENSE of headers"}


def test_says_what_to_do_if_the_cache_was_cleaned_first(env):
    shutil.rmtree(env.cache)
    with pytest.raises(RuntimeError, match=r"headers-1.0-h0_0 has left .* remove .*an env"):
        env.collect("include/h.h")


def test_refuses_a_package_without_a_text(env):
    env.install("bare", ["lib/libbare.so"], [])
    with pytest.raises(RuntimeError, match=r"bare-1.0-h0_0 has no license text"):
        env.collect("include/h.h", "lib/libbare.so")


def test_refuses_a_file_of_no_package(env):
    write(env.prefix / "lib/libstray.so", "")
    with pytest.raises(RuntimeError, match=r"no package installed .*libstray.so"):
        env.collect("include/h.h", "lib/libstray.so")


def test_gccs_libraries_get_the_gnu_texts_of_their_neighbours(env):
    exception = "share/licenses/gcc/RUNTIME.LIBRARY.EXCEPTION"
    env.install("libgcc", ["lib/libgcc_s.so", exception], [], "GPL-3.0-only WITH GCC-exception-3.1")
    env.install("sysroot", ["x86_64/sysroot/usr/share/licenses/glibc/COPYING.LIB"], [])
    with pytest.raises(RuntimeError, match="lacks the GPL"):
        env.collect("lib/libgcc_s.so")
    env.install("binutils_impl_linux-64", [], ["COPYING3"])
    names = {Path(path).name for path in env.collect("lib/libgcc_s.so")}
    assert names == {"COPYING3", "COPYING.LIB", "RUNTIME.LIBRARY.EXCEPTION"}
