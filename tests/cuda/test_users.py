"""Whether CUDA IPC works between uids is the driver's to say. We must be right either way."""

import pwd

import pytest

from cuda.harness.kernel_app import KernelApp
from cuda.harness.sharing import why_not_shared
from doctor.report import STRANGER, doctor, needs_root

pytestmark = needs_root

# A bare host may have no names for users.
ROOT = next((user.pw_name for user in pwd.getpwall() if user.pw_uid == 0), "0")


@pytest.fixture(params=["as it is", "switched"])
def opens(request, cuda):
    """Tells whether one uid opens another's memory, with the emulated driver set either way."""
    if request.param == "switched":
        request.getfixturevalue("emulation").switch_on("ipc-between-users")
    return lambda *uids: not why_not_shared(*(cuda.spawn(uid=uid) for uid in uids))


def check_leases(app, works, blame):
    if works:
        assert app.add_one("cuda") == app.add_one("auto") == [("cuda", "")]
        return
    with pytest.raises(Exception, match=f"{blame}.*needs one uid. Run .* as one user") as refusal:
        app.add_one("cuda")
    assert "namespace" not in str(refusal.value)
    [(memory, why)] = app.add_one("auto")
    assert memory == "host"
    assert blame in why


def test_a_client_of_another_user(cuda, opens):
    daemon = cuda.daemon(cuda.own_triton(), config={"socket_group": STRANGER})
    works = opens(0, STRANGER)
    blame = f"This process runs as user {STRANGER} and the daemon as {ROOT}"
    check_leases(cuda.spawn(KernelApp, daemon.socket, STRANGER), works, blame)

    report = doctor(daemon.socket, "--gpu", "--as", str(STRANGER), env=cuda.env())
    if works:
        assert "gpu-handle" in report.marked("ok"), report
    else:
        assert blame in report.only_fault("gpu-handle")


def test_a_triton_of_another_user(cuda, opens):
    daemon = cuda.daemon(cuda.own_triton(), uid=STRANGER)
    works = opens(STRANGER, 0)
    blame = f"Triton runs as user {ROOT} and the daemon as {STRANGER}"
    check_leases(cuda.spawn(KernelApp, daemon.socket, STRANGER), works, blame)
    assert (blame in daemon.status().get("cuda_unavailable", "")) != works
