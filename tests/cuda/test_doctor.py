"""`doctor --gpu`, where there is a GPU."""

from doctor.report import WELL, doctor


def test_it_leases_gpu_memory_opens_it_and_gives_it_back(cuda, served):
    report = doctor(served.socket, "--gpu", env=cuda.env())
    assert (report.status, report.marked("FAIL")) == (WELL, {})
    assert report.marked("ok")["gpu"] == f"leased 4 KiB on {cuda.devices[0]}"
    assert "read what the other wrote" in report.marked("ok")["gpu-handle"]
    assert report.marked("ok")["gpu-number"] == "0 in Triton"
    served.wait_until_empty()


def test_it_fails_where_the_client_cannot_see_the_gpu(cuda, served):
    report = doctor(served.socket, "--gpu", env=cuda.env(visible=[]))
    assert f"cannot see {cuda.devices[0]}" in report.only_fault("gpu-handle")
    served.wait_until_empty()


def test_without_a_daemon_it_asks_the_driver(cuda, make_daemon):
    absent = make_daemon(cuda.triton, start=False)
    report = doctor(absent.socket, "--gpu", "--upstream", cuda.triton.grpc_address, env=cuda.env())
    report.only_fault("socket")
    assert report.marked("ok")["gpu"] == f"the driver finds {cuda.devices[0]}"
