"""Whatever keeps the daemon from serving, the program gets its answers."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from accel.app import MIB
from accel.running import ACCELERATOR, DECLARED, address_for, reports_in, requests_of, run_with
from service.certificates import issue
from support import wait_until
from support.paths import CACHE

ECHO = "import sys; from accel.app import App; print(App(*sys.argv[1:]).echoes())"


@pytest.fixture(autouse=True)
def models(triton):
    triton.load("identity_uint8", "matrix")


def notices(capfd):
    return [line for line in capfd.readouterr().err.splitlines() if "tensorlease.accel" in line]


def wait_until_accelerated(app, daemon):
    before = requests_of(daemon)

    def is_accelerated():
        assert app.echoes()
        return requests_of(daemon) > before

    wait_until(is_accelerated, "the program to use the daemon")


def test_a_program_runs_before_a_daemon_with_it_and_after_it(make_daemon, start_app, kind, capfd):
    daemon = make_daemon(http=True, start=False)
    app = start_app(daemon, kind)
    assert app.echoes() and app.echoes()
    [notice] = notices(capfd)
    assert "runs untouched: cannot reach the tensorlease daemon" in notice

    wait_until_accelerated(app, daemon.start())
    daemon.stop()
    assert app.echoes() and app.echoes()
    wait_until_accelerated(app, daemon.start())


def test_another_triton_runs_untouched_though_its_daemon_has_the_same_instance_name(
    triton, make_triton, make_daemon, start_app, capfd
):
    config = {"instance": f"twin{triton.pid}"}
    other = make_triton(["identity_uint8"])
    earlier = make_daemon(other, config=config)
    earlier.end(signal.SIGKILL)  # Its regions stay, as those of a daemon on another host would.
    daemon = make_daemon(config=config)
    assert other.registrations(daemon.region_prefix)

    for kind in ("http", "grpc.aio"):
        app = start_app(daemon, kind, address_for(kind, other))
        assert app.echoes() and app.echoes()
        [notice] = notices(capfd)
        assert "is not the Triton that the daemon shares memory with" in notice
    assert requests_of(daemon) == 0


def test_tls_is_taken_over_only_if_the_daemon_has_it_too(
    make_triton, make_daemon, daemon, start_app, tmp_path, capfd
):
    authority = issue(tmp_path, "authority")
    identity = issue(tmp_path, "triton", by=authority, hosts="IP:127.0.0.1")
    flags = [f"--grpc-server-cert={identity.cert}", f"--grpc-server-key={identity.key}"]
    secure = make_triton(["identity_uint8"], args=["--grpc-use-ssl=1", *flags])
    tls = {"enabled": True, "ca_file": str(authority.cert)}
    matching = make_daemon(secure, config={"upstream": {"tls": tls}})
    options = {"ssl": True, "root_certificates": str(authority.cert)}

    assert start_app(matching, "grpc", **options).echoes()
    assert (requests_of(matching), notices(capfd)) == (1, [])
    assert start_app(daemon, "grpc", secure.grpc_address, **options).echoes()
    [notice] = notices(capfd)
    assert "it has TLS" in notice


def test_a_server_that_is_down_gives_the_clients_own_error(daemon, start_app):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{unused.getsockname()[1]}"
        assert start_app(daemon, "http", url).infer_matrix(1)[1] == "ConnectionRefusedError"
        assert start_app(daemon, "grpc", url).infer_matrix(1)[1] == "StatusCode.UNAVAILABLE"


def test_a_tritonclient_that_is_too_new_runs_untouched(triton, daemon, tmp_path):
    (tmp_path / "tritonclient").symlink_to(CACHE / "tritonclient-newest/tritonclient")
    (tmp_path / "tritonclient-3.0.0.dist-info").mkdir()
    (tmp_path / "tritonclient-3.0.0.dist-info/METADATA").write_text("Version: 3.0.0\n")
    arguments = "-m", "tensorlease.accel", "-c", ECHO, "http", triton.http_address
    done = run_with(daemon, *arguments, packages=[tmp_path])
    assert (done.stdout, requests_of(daemon)) == ("True\n", 0)
    [notice] = done.stderr.splitlines()
    assert "tritonclient 3.0.0 runs untouched" in notice


def test_tensors_that_get_no_memory_go_inline_and_the_report_says_why(triton, make_daemon):
    daemon = make_daemon(config={"limits": {"total": {"memory": "1MiB"}}})
    done = run_with(daemon, *ACCELERATOR, "-c", ECHO, "grpc", triton.grpc_address)
    [report] = reports_in(done.stderr).values()
    assert (done.stdout, report.requests) == ("True\n", 0)
    assert any("a lease was not to be had" in why and "1 MiB" in why for why in report.misses)


def test_requests_that_only_tritons_own_port_can_take_go_there(triton, make_daemon, start_app):
    daemon = make_daemon(http=False)
    app = start_app(daemon, "http")
    assert app.echoes(request_compression_algorithm="gzip")
    assert app.echoes(query_params={"tenant": 1})
    # Triton may forward the headers of only one of its ports.
    assert app.infer_matrix(5, headers={"x-camera": "lobby"}) == 5
    assert triton.journal("matrix")[-1]["parameters"]["x-camera"] == "lobby"
    assert requests_of(daemon) == 0
    assert app.echoes(response_compression_algorithm="gzip")
    assert requests_of(daemon) == 1


def test_headers_that_the_daemon_cannot_pass_on_leave_it_healthy(make_daemon, start_app):
    daemon = make_daemon(http=False)
    for _ in range(3):
        app = start_app(daemon, "http")
        assert [app.infer_matrix(n, headers={"x-camera": "lobby"}) for n in range(3)] == [0, 1, 2]
    assert "DEGRADED" not in daemon.run("status").stdout
    assert (app.infer_matrix(5), requests_of(daemon)) == (5, 1)


def test_a_hung_model_holds_up_no_other(large_pool_triton, make_daemon, start_app):
    triton = large_pool_triton
    triton.load("counter", "identity_uint8")
    daemon = make_daemon(triton, http=False)
    app = start_app(daemon, "grpc")
    with triton.gate("counter"):
        app.send_crowd("counter", 3700)
        wait_until(lambda: requests_of(daemon) >= 3072, "the crowd to go through the daemon")
        assert app.echoes_asynchronously()
    wait_until(lambda: len(app.crowd_errors()) == 3700, "the crowd's answers")
    assert not any(app.crowd_errors())


def test_a_refused_step_is_not_sent_again_after_later_ones(triton, make_daemon, start_app):
    triton.load("running_sums")
    daemon = make_daemon(config={"limits": {"per_session": {"requests": 1}}})
    app = start_app(daemon, "grpc")
    app.start_stalled_stream()
    app.send_step(1, sequence_start=True)
    app.answers(1)
    with triton.gate() as gate:
        app.send_step(10, parameters=gate.parameters)
        gate.wait_for_arrival()
        app.send_step(100)
        wait_until(lambda: "QUOTA_EXCEEDED" in str(daemon.status()), "the refusal")
    wait_until(lambda: not daemon.status()["sessions"][0].get("in_flight"), "that step to end")
    app.send_step(1000, sequence_end=True)
    wait_until(lambda: len(triton.journal("running_sums")) == 3, "the last step to run")

    first, second, error = app.finish_stalled_stream()
    assert (first, second) == (1, 11)
    assert "a step was refused, and later ones have run" in str(error)
    assert len(triton.journal("running_sums")) == 3


@pytest.mark.parametrize("kind", ["grpc", "grpc.aio"])
def test_a_request_that_is_sent_again_keeps_its_place_on_a_stream(triton, daemon, start_app, kind):
    triton.add_model("declared", DECLARED)
    app = start_app(daemon, kind)
    for _ in range(3):
        assert app.stream_rows("declared", [600]) == [600]
    counts = [600, 900, 600, 600, 901, 600]
    assert app.stream_rows("declared", counts) == counts


def test_a_forked_child_keeps_an_array_that_its_parent_drops(daemon, start_app):
    assert start_app(daemon, "http.aio").child_keeps_an_answer()
    assert requests_of(daemon) == 7


@pytest.mark.parametrize("kind", ["http", "grpc.aio"])
def test_a_request_in_flight_outlives_the_daemon(triton, daemon, start_app, kind):
    app, gate = start_app(daemon, kind), triton.gate()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(app.infer_matrix, 7, gate.parameters)
        with gate:
            gate.wait_for_arrival()
            assert requests_of(daemon) == 1
            daemon.end(signal.SIGKILL)
        assert answer.result() == 7


def test_an_async_request_in_flight_outlives_the_daemon(triton, daemon, start_app):
    app = start_app(daemon, "grpc")
    with triton.gate() as gate:
        app.submit_matrix(7, gate.parameters)
        gate.wait_for_arrival()
        daemon.end(signal.SIGKILL)
    assert app.answers(1) == [7]


@pytest.mark.parametrize("kind", ["grpc", "grpc.aio"])
def test_a_stream_goes_on_in_order_without_the_daemon(triton, daemon, start_app, kind):
    app, gate = start_app(daemon, kind), triton.gate()
    with ThreadPoolExecutor() as pool:
        answers = pool.submit(app.stream_around, gate)
        with gate:
            gate.wait_for_arrival()
            assert requests_of(daemon) >= 2
            daemon.end(signal.SIGKILL)
        assert answers.result() == [1, 2, 3]


@pytest.mark.parametrize(
    ("kind", "of_client", "of_call", "error"),
    [
        ("http", {"network_timeout": 3}, {}, ("TimeoutError", "timed out")),
        ("http.aio", {"conn_timeout": 3}, {}, ("TimeoutError", "")),
        (
            "grpc",
            {},
            {"client_timeout": 0.3},
            ("StatusCode.DEADLINE_EXCEEDED", "Deadline Exceeded"),
        ),
    ],
)
def test_a_timeout_is_the_clients_own_and_spoils_no_later_answer(
    triton, daemon, start_app, kind, of_client, of_call, error
):
    app = start_app(daemon, kind, **of_client)
    # On a loaded machine the client's timeout may end any request, so these are tried until right.
    wait_until(lambda: app.infer_matrix(1) == 1 and requests_of(daemon))
    with triton.gate() as gate:
        assert app.infer_matrix(2, gate.parameters, **of_call)[1:] == error
    for value in (3, 4, 5):
        while (answer := app.infer_matrix(value)) == ("error", *error):
            pass
        assert answer == value


def test_cancelling_an_async_request_or_a_stream(triton, daemon, start_app):
    app = start_app(daemon, "grpc")
    cancelled = ("error", "StatusCode.CANCELLED", "Locally cancelled by application!")
    with triton.gate() as gate:
        app.submit_matrix(1, gate.parameters)
        gate.wait_for_arrival()
        app.cancel()
        assert app.answers(1) == [cancelled]
        app.start_stream()
        app.send_matrix(2)
        app.call("stop_stream", cancel_requests=True)
        assert app.answers(2) == [cancelled] * 2
        app.start_stream(stream_timeout=0.1)
        assert app.answers(3)[2] == ("error", "StatusCode.DEADLINE_EXCEEDED", "Deadline Exceeded")
    assert app.infer_matrix(3) == 3


def test_requests_that_are_made_at_once_run_at_once(triton, daemon, start_app, kind):
    triton.load("own_threads")
    app = start_app(daemon, kind, **({"concurrency": 2} if kind == "http" else {}))
    assert app.both_reach_the_model(triton.gate()) == [1, 2]
    assert requests_of(daemon) == 2


def test_tensors_beyond_the_size_of_a_frame_travel_in_leases(daemon, start_app):
    app = start_app(daemon, "grpc")
    assert app.echoes(65 * MIB)
    assert requests_of(daemon) == 1


def test_an_input_that_is_filled_again_keeps_one_lease(triton, daemon, start_app, kind):
    triton.load("image_sum")
    app = start_app(daemon, kind)

    assert app.refill_one_input([1, 2, 3, 4]) == [512 * 512 * 3 * it for it in (1, 2, 3, 4)]

    large = [it for it in daemon.status()["leases"] if int(it["byte_size"]) > MIB // 2]
    assert len(large) == 1


def test_small_requests_go_directly_until_a_reply_is_large(triton, daemon, start_app, kind):
    triton.load("detector")
    app = start_app(daemon, kind)
    assert [app.detect(count) for count in (1, 2, 3)] == [1, 2, 3]
    assert requests_of(daemon) == 1
    assert [app.detect(count) for count in (100_000, 4, 100_000)] == [100_000, 4, 100_000]
    assert requests_of(daemon) == 3


def test_a_verbose_client_runs_untouched(triton, daemon):
    code = ECHO.replace("App(*sys.argv[1:])", "App(*sys.argv[1:], verbose=True)")
    code = code.replace("echoes()", "echoes(20_000)")
    for kind in ("http", "grpc"):
        done = run_with(daemon, *ACCELERATOR, "-c", code, kind, address_for(kind, triton))
        assert done.stdout.endswith("True\n")
        assert "runs untouched: with verbose=True" in done.stderr
    assert requests_of(daemon) == 0


def test_a_revoked_session_leaves_the_program_running(daemon, start_app):
    app = start_app(daemon, "grpc")
    assert app.echoes()
    [session] = daemon.status()["sessions"]
    assert daemon.run("revoke", "--session", str(session["id"])).returncode == 0
    assert app.echoes() and app.echoes()
    assert requests_of(daemon) == 1
