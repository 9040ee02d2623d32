"""The facts about Triton that the daemon is built on. No daemon takes part."""

import contextlib

import pytest

from contract.direct import Region, answered
from contract.releases import (
    DEFERRING,
    MISSING_MARKS,
    PASSWORD,
    REAL,
    REAL_DEFERS,
    SUPPORTED,
    UNCHANGED,
    WITHOUT_CLIENT_SHM,
    WITHOUT_FENCE,
    needs_refusals,
    on,
    restricting,
)
from support import wait_until
from support.triton import TritonError

MODELS = ["slow"]


@pytest.fixture
def region(triton):
    with contextlib.closing(Region()) as region:
        yield region

    def is_gone():
        with contextlib.suppress(TritonError):
            triton.call(f"systemsharedmemory/region/{region.name}/unregister", {})
        return not triton.registrations(region.name)

    wait_until(is_gone)


@pytest.fixture
def held(direct, region, gate):
    """A request that has read from the region, and has yet to write to it."""
    direct.register(region)
    call = direct.start(region.request("slow", 1, gate=gate))
    gate.wait_for_arrival()
    yield call
    gate.open()
    call.result()


@on(*SUPPORTED, WITHOUT_FENCE, WITHOUT_CLIENT_SHM)
def test_metadata_gives_the_version_and_always_offers_shared_memory(direct, release):
    metadata = direct.call("ServerMetadata")
    assert metadata.version == release.version
    assert "system_shared_memory" in metadata.extensions


@on(*SUPPORTED)
def test_a_name_is_listed_and_taken_from_its_register_to_its_unregister(direct, region):
    assert not direct.has(region.name)
    direct.register(region)
    assert direct.has(region.name)
    assert direct.regions(region.name) == [region.name]
    with answered("ALREADY_EXISTS", f"shared memory region '{region.name}' already"):
        direct.register(region)

    assert direct.unregister(region.name)
    assert not direct.has(region.name)
    assert direct.unregister(region.name)


@on(*SUPPORTED)
def test_a_request_for_an_unknown_region_never_runs(direct, region, triton):
    with answered("NOT_FOUND", "Unable to find shared memory region"):
        direct.start(region.request("slow", 1)).result()
    assert not triton.journal("slow")


@on(*SUPPORTED)
def test_an_unlinked_file_serves_on_but_cannot_be_registered_again(direct, region):
    direct.register(region)
    region.path.unlink()
    direct.start(region.request("echo", 1)).result()
    assert region.holds_output(1)

    direct.fence(region.name)
    with answered("INTERNAL", "Unable to open shared memory region"):
        direct.register(region)


@on(*SUPPORTED)
def test_a_region_in_use_is_listed_and_takes_requests_after_an_unregister(direct, region, held):
    direct.unregister(region.name)
    assert direct.has(region.name)
    with answered("ALREADY_EXISTS", "shared memory region"):
        direct.register(region)
    direct.start(region.request("echo", 2, offset=128)).result()
    assert region.holds_output(2, offset=128)


@on(*SUPPORTED)
def test_a_cancelled_request_writes_late_but_not_after_the_fence(direct, region, gate):
    direct.register(region)
    call = direct.start_on_stream(region.request("slow", 1, gate=gate))
    gate.wait_for_arrival()
    call.cancel()
    assert not any(direct.try_fence(region.name) for _ in range(10))
    assert region.holds_output(0)

    gate.open()
    direct.fence(region.name)
    assert region.holds_output(1)


@on(*SUPPORTED)
def test_an_unregister_without_a_name_drops_everyones_regions(direct, region):
    direct.register(region)
    assert direct.unregister("")
    assert not direct.has(region.name)


@needs_refusals
@on(*UNCHANGED)
def test_up_to_2_52_an_unregister_of_a_region_in_use_is_refused(direct, region, held, gate):
    with answered("INTERNAL", f"Cannot unregister shared memory region '{region.name}', it is"):
        direct.call("SystemSharedMemoryUnregister", name=region.name)
    gate.open()
    held.result()
    assert direct.has(region.name)


@on(*DEFERRING, *[REAL] * REAL_DEFERS)
def test_from_2_53_an_unregister_of_a_region_in_use_is_deferred(direct, region, held, gate):
    assert direct.unregister(region.name)
    assert direct.has(region.name)
    gate.open()
    wait_until(lambda: not direct.has(region.name))
    assert region.holds_output(1)


@needs_refusals
@on(MISSING_MARKS)
def test_a_deferred_unregister_may_have_to_be_repeated(direct, region, held, gate):
    assert direct.unregister(region.name)
    gate.open()
    held.result()
    assert direct.has(region.name)
    direct.fence(region.name)


@needs_refusals
@on(WITHOUT_FENCE)
def test_before_2_50_a_region_that_is_gone_may_still_be_written(direct, region, held, gate):
    assert direct.try_fence(region.name)
    assert not direct.regions(region.name)
    assert region.holds_output(0)
    gate.open()
    held.result()
    assert region.holds_output(1)


@on(WITHOUT_CLIENT_SHM)
def test_from_2_68_only_a_register_or_unregister_shows_that_shared_memory_is_off(direct, region):
    assert not direct.has(region.name)
    with answered("UNIMPLEMENTED", "Client shared memory is disabled"):
        direct.register(region)
    with answered("UNIMPLEMENTED", "Client shared memory is disabled"):
        direct.unregister(region.name)


@on(*restricting("health"))
def test_a_restricted_protocol_looks_like_an_outage_but_for_its_words(direct):
    for method in "ServerLive", "ServerReady":
        with answered("UNAVAILABLE", "This protocol is restricted, expecting header 'triton-grpc"):
            direct.call(method)
    with answered("UNAVAILABLE", "This protocol is restricted"):
        direct.call("ModelReady", name="echo")
    assert direct.call("ServerLive", headers=PASSWORD).live
    assert direct.call("ServerMetadata").version
