"""Status, health and doctor agree on a Triton that is not ready, or is no Triton."""

import concurrent.futures
import contextlib

import grpc
import pytest
from tritonclient.grpc import service_pb2 as wire

import tensorlease
from doctor.report import doctor
from service.reloading import reload
from service.traffic import FOUR, verdict
from support import Triton, wait_until
from support.daemon import PATIENTLY
from support.repository import identity_config


def health(daemon, *flags):
    result = daemon.run("health", "--ready", PATIENTLY, *flags)
    assert result.returncode == (0 if result.stdout == "ready\n" else 1), result
    return result.stdout.rstrip()


class TritonThatIsNotReady(Triton):
    def _answers(self, path):
        return super()._answers(path.replace("health/ready", "health/live"))


@pytest.fixture
def half_loaded():
    """A Triton that is strict, as by default, and whose model `broken` has failed to load."""
    args = ["--strict-readiness=true", "--exit-on-error=false"]
    triton = TritonThatIsNotReady(["echo", "broken"], args=args)
    triton.repository.write("broken", identity_config("INT32").replace('"echo"', '"absent"'))
    with triton:
        yield triton


def test_a_model_that_failed_to_load_shows_until_it_is_mended(half_loaded, make_daemon):
    daemon = make_daemon(half_loaded)
    diagnosis = daemon.status()["upstream"]["readiness_problem"]
    assert diagnosis.startswith("Triton says that it is not ready: model 'broken' is UNAVAILABLE: ")
    assert health(daemon) == f"not ready: {diagnosis}"
    assert verdict(daemon) == f"DEGRADED  {diagnosis}"
    assert doctor(daemon.socket).only_fault("models") == diagnosis
    alone = doctor(f"{daemon.directory}/vacant.sock", "--upstream", half_loaded.grpc_address)
    assert alone.only_fault("models") == diagnosis
    assert daemon.log().count(diagnosis) == 1

    assert daemon.run("health", "--live", PATIENTLY).returncode == 0
    assert health(daemon, "--model", "echo") == "ready"
    assert "version 2" in health(daemon, "--model", "echo", "--model-version", "2")
    assert "'broken'" in health(daemon, "--model", "broken")
    with tensorlease.connect(socket=daemon.socket, wait=60) as client:
        assert list(client.model("echo").infer(FOUR)["OUTPUT0"]) == FOUR["INPUT0"]

    half_loaded.add_model("broken", identity_config("INT32"))
    wait_until(lambda: verdict(daemon).startswith("HEALTHY"), "the daemon to notice by itself")
    assert health(daemon) == "ready"


def kserve_handler(name, extensions):
    """Stands in for a server that has the KServe protocol, and none of Triton's other calls."""
    replies = {
        "ServerLive": wire.ServerLiveResponse(live=True),
        "ServerReady": wire.ServerReadyResponse(ready=True),
        "ServerMetadata": wire.ServerMetadataResponse(
            name=name, version="0.21.0", extensions=extensions
        ),
    }
    methods = {
        method: grpc.unary_unary_rpc_method_handler(lambda *_, it=reply: it.SerializeToString())
        for method, reply in replies.items()
    }
    return grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)


@pytest.fixture
def kserve():
    with contextlib.ExitStack() as stack:

        def start(name, extensions):
            threads = stack.enter_context(concurrent.futures.ThreadPoolExecutor(2))
            server = grpc.server(threads, handlers=[kserve_handler(name, extensions)])
            port = server.add_insecure_port("127.0.0.1:0")
            server.start()
            stack.callback(lambda: server.stop(None).wait())
            return f"127.0.0.1:{port}"

        yield start


@pytest.mark.parametrize("copy_fallback", [False, True])
def test_a_server_that_is_no_triton_is_named(kserve, make_daemon, copy_fallback):
    address = kserve("kserve", ["model_repository_extension"])
    daemon = make_daemon(address, config={"upstream": {"copy_fallback": copy_fallback}})
    diagnosis = wait_until(lambda: daemon.status()["upstream"]["problem"], "the first probe")
    assert "is 'kserve', not Triton, and lacks Triton's shared-memory extension" in diagnosis
    assert verdict(daemon) == f"DEGRADED  {diagnosis}"
    assert health(daemon) == f"not ready: {diagnosis}"
    assert doctor(daemon.socket).only_fault("access") == diagnosis
    alone = doctor(f"{daemon.directory}/vacant.sock", "--upstream", address)
    assert alone.only_fault("access") == diagnosis
    assert "Triton 0.21.0" not in daemon.run("status").stdout + alone.text + daemon.log()


def test_a_triton_without_the_extension_is_told_from_another_server(kserve, make_daemon):
    daemon = make_daemon(kserve("renamed", ["model_configuration"]))
    diagnosis = doctor(daemon.socket).only_fault("access")
    assert "lacks Triton's shared-memory extension" in diagnosis
    assert "upstream.copy_fallback" in diagnosis


def test_a_misspelt_model_in_the_configuration_is_a_warning(make_daemon):
    capped = {"max_in_flight": 2}
    daemon = make_daemon(config={"models": {"detecter": capped, "counter": capped}})
    (warning,) = wait_until(lambda: daemon.status()["warnings"], "the warning")
    assert "'detecter', which is not in Triton's repository. Did you mean 'detector'?" in warning
    assert f"warning: {warning}" in daemon.log()
    assert doctor(daemon.socket).only_fault("settings") == warning

    reload(daemon, {"models": {"detector": capped}})
    wait_until(lambda: not daemon.status()["warnings"], "the warning to go")


@pytest.mark.parametrize("address", ["127.0.0.1:9001", "localhost:9001", ":9001", "[::1]:9001"])
def test_a_tcp_address_is_not_taken_for_a_sockets_file(
    triton, make_daemon, monkeypatch, tmp_path, address
):
    monkeypatch.chdir(tmp_path)
    result = make_daemon(start=False).run(
        "serve", "--socket", address, "--upstream", triton.grpc_address
    )
    assert result.returncode == 64
    assert "is a TCP address, but the daemon listens only on a Unix socket" in result.stderr
    assert not list(tmp_path.iterdir())
