"""The GPUs that the tests run on: the emulated ones, or the host's own."""

import os

from cuda.harness.driver import Driver
from cuda.harness.remote import Remote
from cuda.harness.stand_in import StandIn
from support import ROOT, Triton


class Machine:
    """`visible` lists the GPUs that a process sees, in its order, as indices in `devices`."""

    def __init__(self, emulation, *, stand_in):
        self.emulation = emulation
        self.stand_in = stand_in
        self._probe = Remote(self.env(), Driver)
        self.devices = self._probe.devices()

    def close(self):
        self._probe.kill()

    def env(self, visible=None):
        """What to add to the environment of a daemon or a client."""
        paths = [ROOT / "client-stubs/python/src", ROOT / "tests"]
        env = {"PYTHONPATH": os.pathsep.join(map(str, paths))}
        return env | self._visibility(visible) | (self.emulation.env if self.emulation else {})

    def upstream(self, visible=None):
        """A Triton on these GPUs, or its stand-in, that has yet to be started."""
        if self.stand_in:
            return StandIn(env=self.env(visible))
        preload = self.emulation.triton_env if self.emulation else {}
        return Triton(env=self._visibility(visible) | preload)

    def memory(self, device):
        """A GPU's used and total bytes, as the driver counts them over all processes."""
        self._probe.use(device)
        return self._probe.memory()

    def _visibility(self, visible):
        if visible is None:
            # The host's own setting names none of the emulated GPUs.
            return {"CUDA_VISIBLE_DEVICES": "0,1"} if self.emulation else {}
        return {"CUDA_VISIBLE_DEVICES": ",".join(self.devices[index] for index in visible)}
