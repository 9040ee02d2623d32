"""The daemon lends no one its own rights, or Triton's."""

import contextlib
import os

import pytest

import tensorlease
from api.tensors import strings
from api.users import ADMINS, ALICE, BOB, CLIENTS, DAEMON_USER, needs_root
from contract.fake_triton import FakeTriton
from dropin.app import fails
from dropin.memory import PAGE, File
from dropin.watching import leases, registrations_of, wait_for_triton
from support.paths import SHM

MODELS = ["slow"]


def assert_refused(app, key):
    with fails():
        app.call("register_system_shared_memory", "mine", key, 1)
    assert app.names() == []


@needs_root
def test_a_key_must_name_a_file_of_the_callers_own(app, spawn, daemon, triton, files):
    alice = spawn(daemon, uid=ALICE)
    alice.assert_works(alice.register("own", files.create(uid=ALICE)))
    alice.unregister()
    for owner in BOB, 0:
        file = files.create(uid=owner, mode=0o666)
        with fails("PERMISSION_DENIED", file.path.name):
            alice.register("mine", file)
        assert not registrations_of(triton, file)

    # Even root, and even when its owner has registered it.
    assert_refused(app, alice.register("own", files.create(uid=ALICE)).file.key)


def test_the_daemons_own_files_are_refused(app, daemon):
    with tensorlease.connect(daemon.socket) as client, client.lease(PAGE):
        own_files = list(SHM.glob(f"{daemon.region_prefix}*"))
        assert daemon.files()[0] in own_files
        for path in own_files:
            for key in path.name, f"/{path.name}", f"//{path.name}":
                assert_refused(app, key)

        another_name = app.files.name()
        another_name.path.hardlink_to(daemon.files()[0])
        assert_refused(app, another_name.key)
        another_name.path.unlink()


def test_another_daemons_leases_are_refused(app, make_daemon):
    neighbour = make_daemon()
    with tensorlease.connect(neighbour.socket) as client, client.lease(PAGE):
        assert_refused(app, neighbour.files()[0].name)


def test_the_regions_of_tritons_backends_are_refused(app):
    name = f"triton_python_backend_shm_region_{app.files.name().path.name}"
    file = File(SHM / name).create()
    try:
        for key in name, f"/{name}", f"///{name}":
            assert_refused(app, key)
    finally:
        file.path.unlink()


def test_only_a_regular_file_directly_in_dev_shm_will_do(app, daemon, files, tmp_path):
    own = files.create()
    outside = File(tmp_path / "outside").create()
    link_inside, link_outside, fifo, folder = (files.name() for _ in range(4))
    link_inside.path.symlink_to(own.path)
    link_outside.path.symlink_to(outside.path)
    os.mkfifo(fifo.path)
    folder.path.mkdir()

    for key in (
        *(file.key for file in (link_inside, link_outside, fifo, folder)),
        *("", "/", ".", "..", "/..", "x" * 300),
        f"../..{outside.path}",
        f"{folder.key}/..{own.key}",
        f"{own.key}/",
        f"{own.key}\0",
        str(own.path),
    ):
        assert_refused(app, key)
    assert not leases(daemon)


def test_a_request_that_cannot_be_checked_is_not_sent(triton, make_daemon, open_app):
    restriction = "--grpc-restricted-protocol=model-config:admin=sesame"
    with contextlib.closing(FakeTriton(triton.grpc_address, "2.51.0", [restriction])) as fake:
        daemon = wait_for_triton(make_daemon(fake.grpc_address))
        with fails(None, "restricted"):
            open_app(daemon).infer("slow", {"INPUT0": [1] * 4})
        assert not triton.journal("slow")
        daemon.stop()


@needs_root
def test_a_file_that_is_swapped_for_anothers_is_not_registered_again(spawn, daemon, triton, files):
    alice = spawn(daemon, uid=ALICE)
    region = alice.register("mine", files.create(uid=ALICE))
    request = region.io(7)
    region.file.path.unlink()
    region.file.create(uid=BOB)
    triton.unregister_all()
    with fails(None, "'mine'"):
        alice.infer("echo", **request)
    assert not registrations_of(triton, region.file)
    assert region.file.read(0, PAGE) == bytes(PAGE)


@needs_root
def test_an_unprivileged_daemon_serves_files_that_it_cannot_read(make_daemon, spawn, triton, files):
    triton.load("identity_bytes")
    daemon = make_daemon(http=True, uid=DAEMON_USER)
    alice = spawn(daemon, uid=ALICE)
    region = alice.register("mine", files.create(uid=ALICE, mode=0o600))
    alice.assert_works(region)
    words = strings(b"one", b"three")
    outputs = [region.room("OUTPUT0", 64, 64)]
    alice.infer("identity_bytes", [region.put("INPUT0", words)], outputs=outputs)
    assert region.holds(words, 64)
    assert region.file.path.stat().st_mode & 0o777 == 0o600

    with fails("PERMISSION_DENIED"):
        alice.register("theirs", files.create(uid=BOB))
    request = region.io(7)
    os.truncate(region.file.path, 0)
    with fails(None, "'mine'"):
        alice.infer("echo", **request)
    alice.kill()
    daemon.wait_until_empty()


@needs_root
@pytest.mark.parametrize("daemon_config", [{"admin_group": ADMINS}])
def test_only_administrators_change_triton(spawn, daemon, triton):
    changes = [
        ("load_model", "echo"),
        ("unload_model", "identity_int8"),
        ("update_trace_settings", "echo", {"trace_rate": None}),
        ("update_log_settings", {"log_info": True}),
    ]
    triton.load("identity_int8")
    alice = spawn(daemon, uid=ALICE)
    for change in changes:
        with fails("PERMISSION_DENIED", "admin"):
            alice.call(*change)
    assert alice.call("is_model_ready", "identity_int8")
    for question in (
        "model_repository_index",
        "inference_statistics",
        "trace_settings",
        "log_settings",
    ):
        assert alice.call(f"get_{question}")

    administrator = spawn(daemon, uid=BOB, groups=(CLIENTS, ADMINS))
    for change in changes:
        administrator.call(*change)
    assert not alice.call("is_model_ready", "identity_int8")
