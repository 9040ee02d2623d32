"""The native model of kernel/, which adds one to FP32 values on the GPU."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from cuda.harness.emulation import LIBRARIES
from support import ROOT

SOURCE = ROOT / "tests/cuda/kernel/add_one.cu"
COMPILED = LIBRARIES / "add_one.fatbin"

CONFIG = """
backend: "add_one"
input { name: "INPUT0" data_type: TYPE_FP32 dims: [-1] }
output { name: "OUTPUT0" data_type: TYPE_FP32 dims: [-1] }
"""
# Triton allows shape tensors on this platform only.
SHAPE_TENSOR = """
platform: "tensorrt_plan"
input { name: "SHAPE" data_type: TYPE_INT32 dims: [2] is_shape_tensor: true }
"""


def compile_kernel():
    """Compiles it for this host's GPUs, unless that has been done."""
    if not COMPILED.exists():
        nvcc = shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
        with tempfile.TemporaryDirectory(dir=LIBRARIES) as folder:
            output = Path(folder, COMPILED.name)
            subprocess.run([nvcc, "--fatbin", "-arch=native", "-o", output, SOURCE], check=True)
            output.rename(COMPILED)
    return COMPILED


def add_kernel_model(triton, *, shape_tensor=False):
    """Loads it as `add_one`. On the emulated driver, Triton itself has no GPU for the instance."""
    emulated = "EMULATED_CUDA_DIR" in triton.env
    instance = "kind: KIND_CPU" if emulated else "kind: KIND_GPU gpus: [0]"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "1").mkdir()
        shutil.copy(LIBRARIES / "libtriton_add_one.so", folder / "1")
        # The emulated driver has the kernel built in, and takes any file for the module.
        shutil.copy(SOURCE if emulated else compile_kernel(), folder / "1" / COMPILED.name)
        config = CONFIG + (SHAPE_TENSOR if shape_tensor else "")
        (folder / "config.pbtxt").write_text(f"{config}instance_group {{ {instance} }}\n")
        triton.add_model("add_one", folder)
