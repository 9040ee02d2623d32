"""The C++ client's GPU cases, from tests/cpp_client/cuda_test.cc. Their suite names the set-up."""

import contextlib
import os

import pytest

from cpp_client.cases import Servant, cases_of, run_case
from cuda.harness.emulation import Status

PROGRAM = "cpp_client_cuda_tests"
CASES = cases_of(PROGRAM)
VISIBLE_TO_CLIENT = {"TwoGpus": [0, 1], "ReversedOrder": [1, 0], "SeesOnlyTheSecond": [1]}
CONFIGS = {"LimitedTo8MiB": {"cuda": {"limit": "8MiB"}}}


class GpuServant(Servant):
    def __init__(self, daemon, cuda, faults):
        super().__init__(daemon)
        self.cuda = cuda
        self.faults = faults

    def uuid(self, index):
        return self.cuda.devices[int(index)]

    def handles_opened(self):
        return self.cuda.emulation.count("cuIpcOpenMemHandle", self.pid)

    def break_the_daemons_gpu(self):
        fault = ("cuMemAlloc", self.daemon.pid, Status.ILLEGAL_ADDRESS)
        self.faults.enter_context(self.cuda.emulation.failing(*fault, sticky=True))


@pytest.mark.parametrize(
    ("case", "upstream"),
    [(case, "grpc") for case in CASES if case.startswith("BothRoutes.")]
    + [(case, "http") for case in CASES],
)
def test_case(case, upstream, cuda, request):
    suite = case.split(".")[0]
    if suite == "AnotherUser" and os.geteuid() != 0:
        pytest.skip("only root can become another user")
    if suite in ("Emulated", "AnotherUser"):
        request.getfixturevalue("emulation")
    env = cuda.env(VISIBLE_TO_CLIENT.get(suite))
    daemon = cuda.daemon(http=upstream == "http", config=CONFIGS.get(suite))
    with contextlib.ExitStack() as faults:
        run_case(PROGRAM, case, GpuServant(daemon, cuda, faults), env)
    daemon.wait_until_empty()
