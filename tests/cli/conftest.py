import os
import subprocess

import numpy as np
import pytest

from support import DEADLINE, daemon_binary
from support.process import reserve_port


@pytest.fixture
def run(tmp_path):
    """Runs the program in the test's folder, where it finds no daemon unless told of one."""

    def run(*arguments, socket="absent.sock", **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        return subprocess.run(
            [daemon_binary(), *arguments],
            cwd=tmp_path,
            env={**os.environ, "TENSORLEASE_SOCKET": socket},
            encoding="utf-8",
            timeout=DEADLINE,
            check=False,
            **options,
        )

    return run


@pytest.fixture
def no_triton():
    """An address where nothing listens."""
    with reserve_port() as port:
        yield f"127.0.0.1:{port.getsockname()[1]}"


@pytest.fixture
def infer(run, daemon, triton, tmp_path):
    """Runs `infer`. An input is an array, the bytes of a file, or an argument's text."""

    def infer(model, inputs, *flags, **options):
        triton.load(model)
        arguments = []
        for number, (name, content) in enumerate(inputs.items()):
            path = content if isinstance(content, str) else f"input{number}.npy"
            if isinstance(content, bytes):
                (tmp_path / path).write_bytes(content)
            elif not isinstance(content, str):
                np.save(tmp_path / path, content)
            arguments.append(f"{name}={path}")
        return run("infer", model, *arguments, *flags, socket=daemon.socket, **options)

    return infer


@pytest.fixture
def outputs(infer, tmp_path):
    """Runs `infer --save`, and returns what NumPy loads from each file, by the file's stem."""

    def outputs(model, inputs, *flags, allow_pickle=False, **options):
        result = infer(model, inputs, "--save", "out", *flags, **options)
        assert (result.returncode, result.stderr) == (0, "")
        arrays = {}
        for file in (tmp_path / "out").iterdir():
            assert f"  out/{file.name}" in result.stdout
            arrays[file.name.removesuffix(".npy")] = np.load(file, allow_pickle=allow_pickle)
            file.unlink()
        return arrays

    return outputs
