"""Calls the C++ compiler."""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from hopcompat import _requirements
from hopcompat._backends.cpp import store
from hopcompat._backends.cpp.rules.pointwise import FROM_LIBRARY
from hopcompat._errors import SetupError, fail

# Nothing here changes a value: no fast math, and no fused multiply-add but where the source asks for one.
_FLAGS = (
    "-std=c++17 -O2 -shared -fPIC -pipe -w -fopenmp-simd -fwrapv -ffp-contract=off -fno-math-errno -fno-trapping-math "
    "-fno-strict-aliasing -fno-exceptions -fno-rtti"
)


def load(source: str) -> ctypes.CDLL:
    """Without a compiler, a library that any compiler has made for this processor will do."""
    purpose = "\0".join([source, _processor(), _libc()])
    try:
        compiler = _requirements.cpp_compiler()
    except _requirements.NoCompiler:
        if (library := store.found(purpose)) is None:
            raise
        return library
    identity = _identity(str(shutil.which(compiler)))
    flags, libraries = _options("clang" in identity)
    flags = [*flags, *shlex.split(os.environ.get("HOPCOMPAT_CXXFLAGS", ""))]

    def build(path: Path) -> None:
        command = [compiler, *flags, "-x", "c++", "-", "-o", str(path), *libraries]
        done = subprocess.run(command, input=source, capture_output=True, text=True)
        if done.returncode:
            fail(
                SetupError,
                f"`{compiler}` failed on a loop's code.\n{done.stderr[:2000].rstrip()}\n"
                "Check CXX and HOPCOMPAT_CXXFLAGS. It takes gcc or clang, with C++17.",
            )

    return store.library(purpose, "\0".join([identity, *flags, *libraries]), build)


@cache
def _identity(compiler: str) -> str:
    version = subprocess.run([compiler, "--version"], capture_output=True, text=True).stdout
    return f"{os.path.realpath(compiler)} {version}"


@cache
def _libc() -> str:
    return " ".join(platform.libc_ver())


@cache
def _processor() -> str:
    try:
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    except OSError:
        return f"{platform.machine()} {platform.processor()} {platform.node()}"
    return "\n".join(line for line in first if line.startswith(("model", "flags", "Features", "CPU", "isa")))


@cache
def _options(is_clang: bool) -> tuple[list[str], list[str]]:
    """What goes before the source, and what after."""
    is_x86, in_vectors = platform.machine() == "x86_64", _vector_functions()
    flags = [*_FLAGS.split(), *(["-march=native", "-mprefer-vector-width=512"] if is_x86 else [])]
    flags += [f"-DVECTOR_{name}={int(name in in_vectors and not is_clang)}" for name in FROM_LIBRARY]
    if is_clang:
        flags += ["-fveclib=libmvec"] if in_vectors else []
    else:
        # Otherwise gcc joins a sine and a cosine, and moves a call into the side of a `where`. Neither vectorizes.
        flags += ["-fno-builtin", "-fno-tree-sink", "-fno-thread-jumps"]
    if sys.platform == "darwin":
        return flags, ["-undefined", "dynamic_lookup"]
    return flags, ["-nodefaultlibs", *(["-l:libmvec.so.1"] if in_vectors else []), "-lm", "-lc", "-lgcc"]


def _vector_functions() -> list[str]:
    """Those that glibc has for x86."""
    try:
        library = ctypes.CDLL("libmvec.so.1")
    except OSError:
        return []
    return [name for name in FROM_LIBRARY if any(hasattr(library, f"_ZGVdN8{v}_{name}f") for v in ("v", "vv"))]
