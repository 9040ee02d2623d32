"""Packs the GPU tests with all that they run on: the daemon, Python, and every shared library.

Programs start through the bundle's own loader and C library, so the host's distribution does not
matter. It needs the same processor family, a POSIX shell, tar, gzip and NVIDIA's driver.
"""

import importlib.metadata
import io
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

from packaging.requirements import Requirement

from support import BUILD, ROOT, daemon_binary

SOURCES = (
    "pyproject.toml",
    "client-stubs/python/src",
    "tests/conftest.py",
    "tests/cpp_client/cases.py",
    "tests/cuda",
    "tests/doctor/__init__.py",
    "tests/doctor/report.py",
    "tests/models",
    "tests/support",
)
INSTALLED = Path(sysconfig.get_path("purelib"))
PACKAGES = ("grpcio", "numpy", "protobuf", "pytest", "pytest-timeout")
# The stand-in needs only the wire format, without the package's heavy imports.
TRITON_WIRE = "tritonclient/grpc/*_pb2*.py"
NOT_NEEDED = re.compile(r"(^|/)(__pycache__|tests?|config-3[^/]*|ensurepip|lib2to3)/|\.(a|pyi)$")
# The host's libcuda.so.1 needs these, and they must match the bundle's C library.
GLIBC_PARTS = ("libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1")

RUN = """\
#!/bin/sh
# Runs tensorlease's GPU tests on this host's GPUs. Arguments go to pytest.
set -eu
BUNDLE=$(mktemp -d)
trap 'rm -rf "$BUNDLE"' EXIT
trap 'exit 1' HUP INT TERM
tar -xzf "$(dirname "$0")/tests.tar.gz" -C "$BUNDLE"
unset TENSORLEASE_BIN TENSORLEASE_BUILD
export BUNDLE HOME="$BUNDLE" PATH="$BUNDLE/bin:$PATH" PYTHONHOME="$BUNDLE" PYTHONNOUSERSITE=1
export PYTHONPATH="$BUNDLE/repo/client-stubs/python/src:$BUNDLE/repo/tests"
"$BUNDLE/bin/python3" -m cuda.on_hardware --stand-in "$@"
"""

WRAPPER = """\
#!/bin/sh
exec "$BUNDLE/lib/{loader}" --library-path "$BUNDLE/lib${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}" \\
  --argv0 "$0" "$BUNDLE/libexec/{name}" "$@"
"""


def make_bundle(folder):
    """Writes `run` and `tests.tar.gz` there, and returns their size."""
    programs = _programs()
    files = _sources() | _python()
    modules = [path for path in files.values() if path.suffix == ".so"]
    libraries = _system_libraries([*programs.values(), *modules])
    loader = next(path for path in libraries if path.name.startswith("ld-"))
    files |= {f"lib/{path.name}": path for path in libraries}
    files |= {f"libexec/{Path(name).name}": path for name, path in programs.items()}

    folder.mkdir(parents=True, exist_ok=True)
    archive, run = folder / "tests.tar.gz", folder / "run"
    with tarfile.open(archive, "w:gz", compresslevel=2, dereference=True) as tar:
        for name, path in files.items():
            tar.add(path, name, filter=_owned_by_root)
        for name in programs:
            _add_script(tar, name, WRAPPER.format(loader=loader.name, name=Path(name).name))
    run.write_text(RUN)
    run.chmod(0o755)
    return archive.stat().st_size + run.stat().st_size


def shared_libraries(binaries):
    """All that they load at their start, the loader included."""
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True, check=True).stdout
    return {Path(path) for path in re.findall(r"(/\S+) \(0x", listing)}


def _system_libraries(binaries):
    """Without those that come in a Python package, which finds them by itself."""
    libraries = {path for path in shared_libraries(binaries) if not path.is_relative_to(INSTALLED)}
    libc = next(path for path in libraries if path.name.startswith("libc.so"))
    return libraries | {libc.with_name(name) for name in GLIBC_PARTS}


def _programs():
    """By the name under which the tests start them."""
    programs = {
        "bin/python3": Path(sys.executable).resolve(),
        "bin/setpriv": Path(shutil.which("setpriv")),
        "repo/build/bin/tensorlease": daemon_binary(),
    }
    programs |= {f"repo/build/bin/{path.name}": path for path in BUILD.glob("bin/*cuda*")}
    if not daemon_binary().exists():
        raise FileNotFoundError(f"{daemon_binary()} has not been built")
    return programs


def _sources():
    files = {}
    for source in SOURCES:
        files |= _tree(ROOT / source, f"repo/{source}")
    return files


def _python():
    home = f"lib/python{sysconfig.get_python_version()}"
    files = _tree(Path(sysconfig.get_path("stdlib")), home)
    names = [path.relative_to(INSTALLED) for path in INSTALLED.glob(TRITON_WIRE)]
    for package in _with_requirements(PACKAGES):
        names += [name for name in package.files if ".." not in name.parts]
    # Beside the standard library, since distributions disagree on where packages go.
    return files | {
        f"{home}/{name}": INSTALLED / name for name in names if not NOT_NEEDED.search(str(name))
    }


def _with_requirements(names):
    for package in map(importlib.metadata.distribution, names):
        yield package
        needs = map(Requirement, package.requires or ())
        yield from _with_requirements(
            need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})
        )


def _tree(path, name):
    if path.is_file():
        return {name: path}
    files = {str(file.relative_to(path)): file for file in path.rglob("*") if file.is_file()}
    return {f"{name}/{part}": files[part] for part in files if not NOT_NEEDED.search(part)}


def _owned_by_root(entry):
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = ""
    return entry


def _add_script(tar, name, text):
    entry = tarfile.TarInfo(name)
    entry.size = len(text)
    entry.mode = 0o755
    tar.addfile(entry, io.BytesIO(text.encode()))
