"""A private model repository, made from tests/models."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from support.paths import BUILD, ROOT

MODELS = ROOT / "tests/models"
ECHO_BACKEND = BUILD / "tests/models/libtriton_echo.so"
DATATYPES = (
    *("BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"),
    *("FP16", "BF16", "FP32", "FP64", "BYTES"),
)


def identity_config(
    datatype: str, dims: Sequence[int] = (-1,), *, max_batch_size: int = 0, python: bool = False
) -> str:
    """The configuration of a model that returns INPUT0 as OUTPUT0."""
    backend = '"python" default_model_filename: "identity.py"' if python else '"echo"'
    tensor = f"data_type: TYPE_{datatype.replace('BYTES', 'STRING')} dims: {list(dims)}"
    return f"""
        backend: {backend}
        max_batch_size: {max_batch_size}
        input {{ name: "INPUT0" {tensor} }}
        output {{ name: "OUTPUT0" {tensor} }}
    """


class Repository:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir()
        for config in MODELS.glob("*/config.pbtxt"):
            self.copy(config.parent)
        for datatype in DATATYPES:
            self.write(f"identity_{datatype.lower()}", identity_config(datatype))

    def copy(self, folder: Path, name: str = "") -> None:
        shutil.copytree(folder, self.path / (name or folder.name), dirs_exist_ok=True)
        self.write(name or folder.name, (folder / "config.pbtxt").read_text())

    def write(self, name: str, config: str) -> None:
        """Sets a model's configuration, and fills in what the models of tests/models leave out."""
        model = self.path / name
        model.mkdir(exist_ok=True)
        if "instance_group" not in config and "ensemble_scheduling" not in config:
            config += "\ninstance_group { kind: KIND_CPU }\n"
        (model / "config.pbtxt").write_text(config)

        listed = re.search(r"versions: \[(.*?)\]", config)
        for version in re.findall(r"\d+", listed[1]) if listed else ["1"]:
            (model / version).mkdir(exist_ok=True)
            for source in _code_for(config):
                if not (model / version / source.name).exists():
                    shutil.copy(source, model / version)


def _code_for(config: str) -> list[Path]:
    if 'backend: "echo"' in config:
        return [ECHO_BACKEND] if ECHO_BACKEND.exists() else []
    named = re.search(r'default_model_filename: "(.*?)"', config)
    if named and (MODELS / "code" / named[1]).exists():
        return [MODELS / "code" / named[1], MODELS / "code/scripted.py"]
    return []
