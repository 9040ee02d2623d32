"""Packs the GPU checks for an x86-64 host that has a driver, nvcc, Python 3.12 and no network.

The checks run on the host's Python, so that they can use its torch and CuPy. Triton's Python models
need NumPy 1, so they get a Python of their own. Our programs start through the bundle's loader and
C library, whereas Triton uses the host's, which must be glibc 2.35 or newer.
"""

import hashlib
import io
import re
import shutil
import subprocess
import sysconfig
import tarfile
from collections.abc import Iterable
from pathlib import Path

from cuda.bundle import sandbox
from support import BUILD, ROOT, daemon_binary
from support.paths import CACHE
from support.triton import installed_wheel

Files = dict[str, Path | str]
"""By the name in the bundle: the file to copy, or the text of a script."""

PACKAGES = CACHE / "gpu-bundle/packages"
MOST_BYTES = 56 << 20
SOURCES = (
    "pyproject.toml",
    sandbox.UNIT,
    "client-stubs/python/src",
    "tests/conftest.py",
    "tests/cpp_client/cases.py",
    "tests/cuda",
    "tests/doctor/__init__.py",
    "tests/doctor/report.py",
    "tests/models",
    "tests/support",
)
BACKENDS = "tests/cuda/libtriton_add_one.so", "tests/models/libtriton_echo.so"
NOT_NEEDED = re.compile(r"(^|/)(__pycache__|tests?|config-3[^/]*|ensurepip|lib2to3)/|\.(a|pyi)$")
# The host's libcuda.so.1 needs these, and they must match the bundle's C library.
GLIBC_PARTS = ("libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1")
ON_EVERY_HOST = re.compile(r"ld-|lib(c|m|dl|rt|pthread|resolv|util|gcc_s|stdc\+\+)\.so")

PROGRAM = """\
#!/bin/sh
exec "$BUNDLE/lib/{loader}" --library-path "$BUNDLE/lib${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}" \\
  --argv0 "$0" "$BUNDLE/libexec/{name}" "$@"
"""
TRITON = """\
#!/bin/sh
export LD_LIBRARY_PATH="$BUNDLE/triton/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
exec "$0.real" "$@"
"""


def make_bundle(folder: Path) -> int:
    """Writes `run` and the parts there, and returns their size."""
    parts = {
        "checks": _checks(),
        "packages": _packages(),
        "triton": _triton(),
        "triton-python": _triton_python(),
    }
    folder.mkdir(parents=True, exist_ok=True)
    paths = [_archive(folder / f"{name}.tar.gz", files) for name, files in parts.items()]
    hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}
    script = Path(__file__).with_name("run.py").read_text()
    (folder / "run").write_text(script.replace("str] = {}", f"str] = {hashes}", 1))
    (folder / "run").chmod(0o755)
    return sum(path.stat().st_size for path in paths)


def shared_libraries(binaries: Iterable[Path | str]) -> set[Path]:
    """All that they load at their start, the loader included."""
    listing = _output_of("ldd", *binaries)
    return {Path(path) for path in re.findall(r"(/\S+) \(0x", listing)}


def _checks() -> Files:
    if not daemon_binary().exists():
        raise FileNotFoundError(f"{daemon_binary()} has not been built")
    programs = {
        "bin/setpriv": Path(shutil.which("setpriv")),
        "repo/build/bin/tensorlease": daemon_binary(),
        "repo/build/bin/cpp_client_cuda_tests": BUILD / "bin/cpp_client_cuda_tests",
    }
    libraries = shared_libraries(programs.values())
    libc = next(path for path in libraries if path.name.startswith("libc.so"))
    loader = next(path for path in libraries if path.name.startswith("ld-"))
    libraries |= {libc.with_name(name) for name in (*GLIBC_PARTS, sandbox.LIBRARY)}

    files: Files = {f"lib/{path.name}": path for path in libraries}
    for name, path in programs.items():
        files[name] = PROGRAM.format(loader=loader.name, name=Path(name).name)
        files[f"libexec/{Path(name).name}"] = path
    for source in SOURCES:
        files |= _tree(ROOT / source, f"repo/{source}")
    files |= {f"repo/build/{backend}": BUILD / backend for backend in BACKENDS}
    files[sandbox.CALLS_FILE] = "\n".join(sorted(_allowed_system_calls()))
    return files


def _packages() -> Files:
    """Without NumPy, since the host's torch and CuPy need the host's."""
    files = _tree(PACKAGES, "packages")
    return {name: path for name, path in files.items() if not name.startswith("packages/numpy")}


def _triton() -> Files:
    """It keeps the wheel's layout, by which its files find each other."""
    home = installed_wheel()
    server = home / "bin/tritonserver"
    backend = home / "backends/python"
    binaries = [server, backend / "libtriton_python.so", backend / "triton_python_backend_stub"]
    wheel = home.parents[1]

    def name_of(path: Path) -> str:
        return f"triton/{path.resolve().relative_to(wheel.parents[2].resolve())}"

    files: Files = {name_of(path): path for path in backend.glob("*.py")}
    files |= {name_of(path): path for path in binaries}
    for path in shared_libraries(binaries):
        if path.resolve().is_relative_to(wheel.resolve()):
            files[name_of(path)] = path
        elif not ON_EVERY_HOST.match(path.name):
            files[f"triton/lib/{path.name}"] = path
    return files | {name_of(server): TRITON, f"{name_of(server)}.real": server}


def _triton_python() -> Files:
    home = f"triton/lib/python{sysconfig.get_python_version()}"
    stdlib = Path(sysconfig.get_path("stdlib"))
    # Triton's own Python library finds its home by the first python3 in PATH, but never runs that.
    files = _tree(stdlib, home) | {"triton/bin/python3": "#!/bin/sh\nexit 1\n"}
    for path in shared_libraries(stdlib.glob("lib-dynload/_ctypes.*")):
        if not ON_EVERY_HOST.match(path.name):
            files[f"triton/lib/{path.name}"] = path
    # Beside the standard library, since distributions disagree on where packages go.
    packages = installed_wheel().parents[1]
    # A NumPy that pip compiled has no libraries of its own.
    for folder in packages / "numpy", *packages.glob("numpy.libs"):
        files |= _tree(folder, f"{home}/{folder.name}")
    return files


def _allowed_system_calls() -> set[str]:
    groups = {}
    for block in _output_of("systemd-analyze", "syscall-filter").split("\n\n"):
        if words := re.sub("#.*", "", block).split():
            groups[words[0]] = words[1:]

    def expand(names: Iterable[str]) -> set[str]:
        return {call for n in names for call in (expand(groups[n]) if n[0] == "@" else [n])}

    allowed: set[str] = set()
    unit = (ROOT / sandbox.UNIT).read_text()
    for denies, names in re.findall(r"(?m)^SystemCallFilter=(~?)(.*)", unit):
        allowed = allowed - expand(names.split()) if denies else allowed | expand(names.split())
    return allowed


def _output_of(*command: Path | str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _tree(path: Path, name: str) -> Files:
    if path.is_file():
        return {name: path}
    if not path.is_dir():
        raise FileNotFoundError(f"{path} is missing")
    files = {str(file.relative_to(path)): file for file in path.rglob("*") if file.is_file()}
    return {f"{name}/{part}": files[part] for part in files if not NOT_NEEDED.search(part)}


def _archive(path: Path, files: Files) -> Path:
    # gzip is several times quicker than xz, and small enough.
    with tarfile.open(path, "w:gz", compresslevel=2, dereference=True) as tar:
        for name, source in files.items():
            if isinstance(source, Path):
                tar.add(source, name)
            else:
                entry = tarfile.TarInfo(name)
                entry.size, entry.mode = len(source), 0o755
                tar.addfile(entry, io.BytesIO(source.encode()))
    if path.stat().st_size > MOST_BYTES:
        raise OSError(f"{path} is over {MOST_BYTES >> 20} MiB")
    return path
