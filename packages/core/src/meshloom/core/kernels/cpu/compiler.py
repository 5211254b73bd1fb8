"""Compile the kernels for this processor, once on each machine, and load them."""

import ctypes
import functools
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import xxhash

from meshloom.core.utils.console import log

_SOURCES = Path(__file__).parent
_FLAGS = ("-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")
_PATIENCE_SECONDS = 120


@functools.cache
def load() -> ctypes.CDLL | None:
    """Only gcc will do: its OpenMP library is torch's, and two would compete for the cores."""
    compiler = shutil.which("gcc")
    if not compiler or sys.platform != "linux":
        return None
    try:
        return _opened(_built(compiler, _FLAGS))
    except (OSError, subprocess.SubprocessError) as error:
        cause = (getattr(error, "stderr", None) or str(error)).strip()
        log.warning("Steps are slower, because the CPU kernels could not be built: %s", cause)
        return None


def _opened(file: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(file))
    except OSError as error:
        file.unlink(missing_ok=True)  # if it is damaged, the next run builds it again
        raise OSError(f"{error}. TMPDIR must be a folder from which programs may run.") from error


def _built(compiler: str, flags: tuple[str, ...]) -> Path:
    # The predefined macros name the compiler's version and all that the processor can do.
    identity = xxhash.xxh3_128(_run(compiler, *flags, "-dM", "-E", "-x", "c", os.devnull).encode())
    identity.update(repr(flags).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        identity.update(source.read_bytes())
    folder = _private_folder()
    if not (file := folder / f"{identity.hexdigest()}.so").exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # ranks may build together
            _run(compiler, *flags, *_SOURCES.glob("*.c"), "-lm", "-o", new := Path(scratch, "new"))
            new.replace(file)
    return file


def _run(*words: str | Path) -> str:
    return subprocess.run(
        words, capture_output=True, text=True, check=True, timeout=_PATIENCE_SECONDS
    ).stdout


def _private_folder() -> Path:
    """Not the data cache, which users may share: what lies here is run."""
    folder = Path(tempfile.gettempdir(), f"meshloom-kernels-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise PermissionError(f"Others could write to {folder}. Remove it, or set TMPDIR.")
    return folder
