"""The GPUs that the tests run on: the emulated ones, or the host's own."""

import os

from cuda.harness.driver import Driver
from cuda.harness.remote import Remote
from support import ROOT, Triton

REHEARSAL = "EMULATED_CUDA_DIR" in os.environ
"""Whether the host's own driver is the emulated one, as when a run on hardware is rehearsed."""


class Machine:
    """`visible` lists the GPUs that a process sees, in its order, as indices in `devices`."""

    def __init__(self, emulation=None):
        self.emulation = emulation
        self._probe = Remote(self.env(), Driver)
        self.devices = self._probe.devices()

    def close(self):
        self._probe.kill()

    def env(self, visible=None):
        """What to add to the environment of a daemon or a client."""
        paths = [ROOT / "client-stubs/python/src", ROOT / "tests", os.getenv("PYTHONPATH")]
        env = {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}
        return env | self._visibility(visible) | (self.emulation.env if self.emulation else {})

    def upstream(self, visible=None):
        """A Triton on these GPUs that has yet to be started."""
        return Triton(env=self.triton_env(visible))

    def triton_env(self, visible=None):
        env = self._visibility(visible)
        if folder := self.env().get("EMULATED_CUDA_DIR", os.getenv("EMULATED_CUDA_DIR")):
            # Triton's own CUDA runtime must find no driver, or it would ask for more than there is.
            preload = f"{folder}/lib/libtriton_preload.so"
            env |= {"EMULATED_CUDA_DIR": folder, "LD_PRELOAD": preload, "LD_LIBRARY_PATH": ""}
        return env

    def memory(self, device):
        """A GPU's used and total bytes, as the driver counts them over all processes."""
        self._probe.use(device)
        return self._probe.memory()

    def _visibility(self, visible):
        if visible is None:
            # The host's own setting names none of the emulated GPUs.
            return {"CUDA_VISIBLE_DEVICES": "0,1"} if self.emulation else {}
        return {"CUDA_VISIBLE_DEVICES": ",".join(self.devices[index] for index in visible)}
