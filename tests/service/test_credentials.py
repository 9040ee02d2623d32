"""TLS, mutual TLS and headers, against real Tritons that demand them."""

import json
import os
import re
import subprocess
from types import SimpleNamespace

import pytest

from api.client import refused
from service.certificates import issue, openssl
from support import DEADLINE, Triton, daemon_binary, wait_until

SECRET = "open-sesame"
GRPC_HEADER = "triton-grpc-protocol-key"
ROUTINE = re.compile(r"\S+ \S+ (debug|info): ")
EVERY_PROTOCOL = "health,metadata,inference,shared-memory,model-config,model-repository"


@pytest.fixture(autouse=True)
def models():
    """The shared Triton is not needed."""


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pki")
    authority = issue(folder, "authority")
    return SimpleNamespace(
        authority=authority,
        triton=issue(folder, "triton", by=authority, hosts="IP:127.0.0.1,DNS:triton.test"),
        daemon=issue(folder, "daemon", by=authority),
        stranger=issue(folder, "stranger"),
    )


def tls_flags(pki):
    return [f"--grpc-server-cert={pki.triton.cert}", f"--grpc-server-key={pki.triton.key}"]


@pytest.fixture(scope="module")
def tls_triton(pki):
    with Triton(["echo"], args=["--grpc-use-ssl=1", *tls_flags(pki)]) as server:
        yield server


@pytest.fixture(scope="module")
def mutual_triton(pki):
    flags = ["--grpc-use-ssl-mutual=1", f"--grpc-root-cert={pki.authority.cert}", *tls_flags(pki)]
    flags += [f"--grpc-restricted-protocol=inference:key={SECRET}"]
    with Triton(["echo"], args=flags) as server:
        yield server


@pytest.fixture(scope="module")
def restricted_triton():
    flags = [f"--grpc-restricted-protocol={EVERY_PROTOCOL}:key={SECRET}"]
    flags += [f"--http-restricted-api=inference:http-key={SECRET}"]
    with Triton(["echo"], args=flags) as server:
        yield server


def tls(authority, identity=None, **keys):
    if identity:
        keys |= {"cert_file": str(identity.cert), "key_file": str(identity.key)}
    return {"tls": {"enabled": True, "ca_file": str(authority.cert) if authority else "", **keys}}


@pytest.fixture
def front(make_daemon):
    """Starts a daemon with these keys of `upstream`. Afterwards, checks that it told no secret."""
    daemons = []

    def front(triton, upstream, **options):
        config = {"log_level": "debug", "upstream": upstream}
        daemons.append(make_daemon(triton, config=config, start=False, **options))
        return daemons[-1].start(wait_for_upstream=False)

    yield front
    for daemon in daemons:
        told = daemon.log() + json.dumps(daemon.status())
        assert "sesame" not in told
        assert "PRIVATE KEY" not in told


def wait_for(client, field):
    return wait_until(lambda: getattr(client.status().upstream, field), f"upstream.{field}")


@pytest.mark.parametrize("server_name", ["", "triton.test"])
def test_inference_goes_over_tls_and_never_over_plain_http(
    front, connect, tls_triton, pki, server_name
):
    client = connect(front(tls_triton, tls(pki.authority, server_name=server_name), http=True))
    wait_for(client, "ready")
    client.assert_works()
    status = client.status()
    assert (status.upstream.tls, status.counters.http_requests) == (True, 0)
    assert "TLS" in status.upstream.http_problem


def test_a_scheme_asks_for_tls_and_the_systems_authorities_apply(front, connect, tls_triton, pki):
    trusting = {"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": str(pki.authority.cert)}
    client = connect(front(f"grpcs://{tls_triton.grpc_address}", {}, env=trusting))
    wait_for(client, "ready")
    client.assert_works()


def test_mutual_tls_with_a_header_outlives_a_restart(front, connect, mutual_triton, pki, tmp_path):
    (tmp_path / "token").write_text(f"{SECRET}\r\n", encoding="utf-8-sig")
    headers = {"headers": {GRPC_HEADER.title(): {"file": str(tmp_path / "token")}}}
    client = connect(front(mutual_triton, tls(pki.authority, pki.daemon) | headers))
    wait_for(client, "ready")
    lease = client.lease()
    client.assert_works(lease)
    mutual_triton.restart()
    wait_until(lambda: len(mutual_triton.registrations()) == 2, "the canary and the lease")
    client.assert_works(lease)


@pytest.mark.parametrize(
    ("server", "settings", "advice"),
    [
        ("tls_triton", lambda pki: tls(pki.stranger), "upstream.tls.ca_file"),
        ("tls_triton", lambda pki: tls(None), "upstream.tls.ca_file"),
        ("tls_triton", lambda pki: tls(pki.authority, server_name="b"), "upstream.tls.server_name"),
        ("tls_triton", lambda pki: {}, "upstream.tls"),
        ("mutual_triton", lambda pki: tls(pki.authority), "cert_file"),
        ("mutual_triton", lambda pki: tls(pki.authority, pki.stranger), "cert_file"),
        ("restricted_triton", lambda pki: tls(pki.authority), "--grpc-use-ssl"),
    ],
    ids=["wrong CA", "no CA", "wrong name", "no TLS", "no cert", "wrong cert", "plain Triton"],
)
def test_a_failed_handshake_says_what_to_check(
    request, front, connect, pki, server, settings, advice
):
    daemon = front(request.getfixturevalue(server), settings(pki))
    client = connect(daemon)
    assert advice in wait_for(client, "problem")
    with refused("UPSTREAM_UNAVAILABLE"):
        client.infer("echo", {"INPUT0": [1]})
    (complaint,) = (line for line in daemon.log().splitlines() if not ROUTINE.match(line))
    assert advice in complaint


@pytest.mark.parametrize("http", [False, True])
def test_headers_go_with_every_call_on_either_port(front, connect, restricted_triton, http):
    headers = {GRPC_HEADER: SECRET, "http-key": {"value": SECRET}}
    client = connect(front(restricted_triton, {"headers": headers}, http=http))
    wait_for(client, "http_in_use" if http else "ready")
    client.assert_works()
    client.assert_works()
    status = client.status()
    assert (status.counters.http_requests, status.upstream.problem) == (2 * http, "")
    assert status.upstream.version
    assert len(list(client.stream("echo", {"INPUT0": [1]}))) == 1


@pytest.mark.parametrize("headers", [{}, {GRPC_HEADER: "close-sesame"}], ids=["none", "wrong"])
def test_a_refused_header_is_named(front, connect, restricted_triton, headers):
    daemon = front(restricted_triton, {"headers": headers})
    client = connect(daemon)
    problem = wait_for(client, "problem")
    assert "Triton  at" not in daemon.log()
    assert GRPC_HEADER in problem
    assert "upstream.headers" in problem
    with refused("UPSTREAM_REJECTED", GRPC_HEADER):
        client.infer("echo", {"INPUT0": [1]})


def check_config(upstream):
    text = json.dumps({"upstream": upstream}, indent=2)
    command = [daemon_binary(), "check-config", "-"]
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=DEADLINE)


def test_check_config_prints_paths_and_no_secrets(pki):
    result = check_config(tls(pki.authority, pki.daemon) | {"headers": {"key": SECRET}})
    assert f"key_file: {pki.daemon.key}\n" in result.stdout
    assert "value: (hidden)\n" in result.stdout
    assert "sesame" not in result.stdout
    assert "BEGIN" not in result.stdout


def test_files_that_could_never_work_are_refused_at_once(pki, tmp_path):
    locked, binary, cut = (tmp_path / name for name in ("locked", "binary", "cut"))
    openssl("pkey", "-in", pki.daemon.key, "-aes128", "-passout", "pass:secret", "-out", locked)
    openssl("x509", "-in", pki.daemon.cert, "-outform", "DER", "-out", binary)
    cut.write_text(pki.daemon.cert.read_text()[:200])
    for key, value, cause in [
        ("ca_file", tmp_path / "absent", "No such file"),
        ("ca_file", pki.authority.key, "holds no valid certificate"),
        ("cert_file", cut, "holds no valid certificate"),
        ("cert_file", binary, "does not hold a PEM certificate"),
        ("key_file", pki.daemon.cert, "holds no valid private key"),
        ("key_file", locked, "passphrase"),
        ("key_file", pki.stranger.key, "is not the key of"),
        ("key_file", pki.daemon.key.read_text(), "not its contents"),
        ("key_file", "", "go together"),
        ("enabled", False, "not turned on"),
    ]:
        result = check_config({"tls": tls(pki.authority, pki.daemon)["tls"] | {key: str(value)}})
        assert result.returncode == 1
        assert cause in result.stderr
        assert "BEGIN" not in result.stderr


def test_a_secrets_file_is_regular_and_not_empty(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").touch()
    for upstream, cause in [
        ({"headers": {"key": {"file": f"{tmp_path}/pipe"}}}, "is not a regular file"),
        ({"tls": {"enabled": True, "key_file": f"{tmp_path}/pipe"}}, "is not a regular file"),
        ({"headers": {"key": {"file": f"{tmp_path}/empty"}}}, "not empty"),
    ]:
        result = check_config(upstream)
        assert result.returncode == 1
        assert cause in result.stderr


@pytest.mark.parametrize("key", ["address", "http_address"])
@pytest.mark.parametrize("scheme", ["", "http://", "https://", "ftp://"])
def test_a_password_in_an_address_is_not_echoed(key, scheme):
    result = check_config({key: f"{scheme}user:{SECRET}@host"})
    assert "cannot hold a user or a password" in result.stderr
    assert SECRET not in result.stdout + result.stderr
