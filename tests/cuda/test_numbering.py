"""Triton's number for a GPU is found where there is evidence, and said to be assumed where not."""

import pytest

from cuda.harness.client import Refused, side_by_side
from doctor.report import doctor
from support import wait_until


def numbers(client):
    return {gpu.device: (gpu.ordinal, gpu.doubt) for gpu in client.status().upstream.gpus}


def test_it_is_found_anew_for_each_triton(cuda, emulation):
    triton = cuda.own_triton(CUDA_VISIBLE_DEVICES="1,0")
    triton.load("simple")
    daemon = cuda.daemon(triton)
    client = cuda.client(daemon)
    client.add_sub(slices := side_by_side(client.lease()))
    assert numbers(client) == {cuda.devices[0]: (1, "")}
    assert "assumed" not in daemon.run("status").stdout

    triton.env["CUDA_VISIBLE_DEVICES"] = "0"
    triton.restart()
    wait_until(lambda: numbers(client) == {cuda.devices[0]: (0, "")}, "the new number")
    client.add_sub(slices)


def test_without_evidence_status_and_doctor_say_that_it_is_assumed(cuda):
    triton = cuda.own_triton(CUDA_DEVICE_ORDER="PCI_BUS_ID")
    ours = {"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}
    daemon = cuda.daemon(triton, env=ours)
    key = f"cuda.devices.{cuda.devices[0]}.upstream_ordinal"

    report = doctor(daemon.socket, "--gpu", env=cuda.env())
    for text in report.marked("note")["gpu-number"], daemon.run("status").stdout:
        assert "is assumed to be 0" in text
        assert key in text

    config = {"cuda": {"devices": {cuda.devices[0]: {"upstream_ordinal": 0}}}}
    client = cuda.client(cuda.daemon(triton, env=ours, config=config))
    client.lease()
    assert numbers(client) == {cuda.devices[0]: (0, "")}


def test_a_wrong_setting_is_obeyed_and_reported(cuda, emulation):
    config = {"cuda": {"devices": {cuda.devices[0]: {"upstream_ordinal": 1}}}}
    client = cuda.client(cuda.daemon(config=config))
    client.lease()
    [violation] = emulation.take_violations()
    assert "peer access" in violation
    [(ordinal, doubt)] = numbers(client).values()
    assert ordinal == 1
    assert "upstream_ordinal is 1, but by Triton's environment it should be 0" in doubt

    emulation.switch_on("no-peer-access")
    with pytest.raises(
        Refused, match="REGISTRATION_FAILED.*PID or IPC.*upstream_ordinal"
    ) as caught:
        client.lease()
    assert "invalid args" in caught.value.error.upstream_message
    assert "run as" not in caught.value.error.message


def test_a_gpu_that_triton_does_not_see_is_reported(cuda, emulation):
    client = cuda.client(cuda.daemon(cuda.triton_seeing([1])))
    client.lease()
    assert emulation.take_violations()
    assert f"leaves out {cuda.devices[0]}" in numbers(client)[cuda.devices[0]][1]
