import os
import re

import pytest

from support import ROOT

SAMPLE = (ROOT / "config/tensorlease.yaml").read_text()
GPU = "GPU-3f2a5c1e-8d47-4b90-a6f3-0c9e71d2b584"


@pytest.fixture
def effective(run):
    def effective(text, *flags, socket=""):
        result = run("check-config", "-", *flags, input=text, socket=socket)
        # A host with little /dev/shm is warned of it.
        errors = re.sub("tensorlease: warning: .*\n", "", result.stderr)
        assert (result.returncode, errors) == (0, "")
        return result.stdout

    return effective


@pytest.fixture
def defaults(effective):
    """Every setting there is, as printed for a user, a session, a header, a GPU and a model."""
    return effective(f"""
        limits: {{users: {{1000: }}, sessions: {{recorder: }}}}
        upstream: {{headers: {{authorization: secret}}}}
        cuda: {{devices: {{{GPU}: }}}}
        models: {{detector: }}
    """)


def test_the_sample_changes_nothing(effective):
    assert effective(SAMPLE) == effective("")


def test_the_sample_shows_every_default(defaults):
    with_examples = re.sub(r"^( +)# (?= *[\w-]+:( |$))", r"\1", SAMPLE, flags=re.MULTILINE)
    lines = (line.partition("#")[0].rstrip() for line in with_examples.splitlines())
    assert [line for line in lines if line] == defaults.splitlines()


def test_the_manual_has_every_key(defaults):
    manual = (ROOT / "docs/configuration.md").read_text()
    keys = re.findall(r"^ *(\w+): ", defaults, re.MULTILINE)
    assert "max_queued" in keys
    assert [key for key in keys if not re.search(rf"\| `([\w.]+\.)?{key}` \|", manual)] == []


def test_flags_override_the_file(effective):
    file = """
        socket: a.sock
        instance: a
        log_level: error
        shutdown_timeout: 1m30s
        upstream: {address: "a:1", http_address: "a:2", user: 7}
    """
    flags = ["--socket", "unix:b.sock", "--instance", "b", "--log-level", "DEBUG"]
    flags += ["--upstream", "grpc://b", "--upstream-http", "", "--upstream-user", "root"]
    assert effective(file, *flags) == effective("""
        socket: b.sock
        instance: b
        log_level: debug
        shutdown_timeout: 90
        upstream: {address: "b:8001", user: 0}
    """)


def test_an_empty_flag_takes_back_the_files_user(effective):
    assert effective("upstream: {user: 7}", "--upstream-user", "") == effective("")


@pytest.mark.parametrize(
    ("flags", "file", "variable", "expected"),
    [
        (["--socket", "flag"], "socket: file", "variable", "flag"),
        ([], "socket: file", "variable", "file"),
        ([], "socket:", "variable", "variable"),
        pytest.param(
            [],
            "",
            "",
            "/run/tensorlease/tensorlease.sock",
            marks=pytest.mark.skipif(os.geteuid() != 0, reason="that is root's default"),
        ),
    ],
)
def test_the_socket_is_found_by_flag_file_variable_default(
    effective, flags, file, variable, expected
):
    assert effective(file, *flags, socket=variable).startswith(f"socket: {expected}\n")


@pytest.mark.parametrize("command", ["check-config", "serve"])
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (
            ["--config", "typo.yaml"],
            "typo.yaml:2: upstream: unknown key 'usr'. Did you mean 'user'",
        ),
        (["--config", "absent.yaml"], "cannot read 'absent.yaml': No such file or directory"),
        (["--config", "."], "cannot read '.': Is a directory"),
        (["--config", "/dev/zero"], "/dev/zero: over 1 MiB"),
        (["--log-level", "loud"], "--log-level: 'loud' is not a log level"),
        (["--upstream-user", "no one"], "--upstream-user: this host has no user 'no one'"),
        (["--socket", "x" * 103], "can have 102"),
    ],
)
def test_a_bad_setting_stops_everything(run, tmp_path, no_triton, command, flags, cause):
    (tmp_path / "typo.yaml").write_text("upstream:\n  usr: 7\n")
    result = run(command, "--upstream", no_triton, *flags)
    assert (result.returncode, result.stdout) == (1 if flags[0] == "--config" else 64, "")
    assert cause in result.stderr
    assert os.listdir(tmp_path) == ["typo.yaml"]


def test_a_quota_that_does_not_fit_the_host_is_a_warning(run):
    result = run("check-config", "-", input="limits: {total: {memory: 1000TiB}}")
    assert result.returncode == 0
    assert result.stderr.startswith("tensorlease: warning: limits.total.memory is 1000 TiB, but")
    assert "warning:" not in result.stdout


def test_serve_runs_on_a_file_saved_on_windows(make_daemon, triton):
    daemon = make_daemon(start=False)
    instance = daemon.directory.name
    file = daemon.directory / "windows.yaml"
    lines = [f"socket: unix://{daemon.socket}", f"instance: {instance}", "upstream:"]
    lines += [f"  address: grpc://{triton.grpc_address}/", "cuda:"]
    file.write_text("\r\n".join(lines), encoding="utf-8-sig")
    daemon.arguments = ["serve", "--config", str(file)]
    daemon.env["TENSORLEASE_SOCKET"] = str(daemon.directory / "overridden.sock")
    status = daemon.start().status()
    assert instance in status["region_prefix"]
    assert status["upstream"]["address"] == triton.grpc_address
