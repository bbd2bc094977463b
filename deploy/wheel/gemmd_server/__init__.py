"""Where the programs of the gemmd-server wheel are, and the commands that run them.

Attributes:
    SERVER: The program `gemmd`.
    BLAS_LIBRARY: The library to name in LD_PRELOAD.
"""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

_ROOT = Path(__file__).resolve().parent

SERVER = _ROOT / "bin/gemmd"
BLAS_LIBRARY = _ROOT / "lib/libgemmd_blas.so"


def run_gemmd() -> NoReturn:
    """The command `gemmd`."""
    _become(SERVER)


def run_gemmctl() -> NoReturn:
    """The command `gemmctl`."""
    _become(_ROOT / "bin/gemmctl")


def _become(program: Path) -> NoReturn:
    # Python ignores these signals, and the program would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(program, [program.name, *sys.argv[1:]])
