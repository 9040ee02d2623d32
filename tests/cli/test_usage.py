import re

import pytest

from support import ROOT

COMMANDS = [
    "serve",
    "status",
    "health",
    "doctor",
    "revoke",
    "models",
    "load",
    "unload",
    "infer",
    "check-config",
]
USAGE = 64


def test_version_is_the_projects(run):
    version = re.search(
        r"project\(tensorlease VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text()
    )
    result = run("--version")
    assert (result.returncode, result.stdout) == (0, f"tensorlease {version[1]}\n")


def test_help_lists_the_commands(run):
    result = run("--help")
    assert result.returncode == 0
    assert re.findall(r"^  ([a-z-]+)  ", result.stdout, re.MULTILINE) == COMMANDS
    bare = run()
    assert (bare.returncode, bare.stdout, bare.stderr) == (USAGE, "", result.stdout)


@pytest.mark.parametrize("words", [["help"], ["help", "doctor"], ["version"]])
def test_help_and_version_work_as_words_too(run, words):
    result = run(*words)
    assert (result.returncode, result.stdout) == (0, run(*words[1:], f"--{words[0]}").stdout)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_has_every_flag(run, command):
    result = run(command, "--help")
    assert result.returncode == 0
    assert f"Usage: tensorlease {command}" in result.stdout
    manual = (ROOT / "docs/command-line.md").read_text()
    for flag in re.findall(r"--[a-z-]+", result.stdout):
        assert re.search(f"`{flag}[` ]", manual), flag


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["stats"], "unknown command 'stats'. Did you mean 'status'?"),
        (["status", "--jsno"], "unknown option '--jsno'. Did you mean '--json'?"),
        (["status", "now"], "unexpected argument 'now'"),
        (["--socket", "a.sock", "status"], "'--socket' goes after the command"),
        (["status", "--interval", "2s"], "--interval requires --watch"),
        (["health", "--live", "--ready"], "--live excludes --ready"),
        (["revoke"], "--lease or --session is required"),
        (["revoke", "7"], "unexpected argument '7'"),
        (["revoke", "--lease", "1", "--session", "2"], "--lease excludes --session"),
        (["infer"], "MODEL is required"),
        (["infer", "simple", "--save"], "--save"),
        (["infer", "m", "--start"], "--start requires --sequence"),
        (["infer", "m", "--end"], "--end requires --sequence"),
        (["infer", "m", "--split", "--sequence", "1"], "--sequence excludes --split"),
        (["unload"], "MODEL is required"),
        (["models", "--model-version", "2"], "NAME"),
    ],
)
def test_misuse_names_the_cause(run, arguments, cause):
    result = run(*arguments)
    assert (result.returncode, result.stdout) == (USAGE, "")
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["status", "--pid", "me"], "--pid: 'me'"),
        (["status", "--user", "no one"], "--user: this host has no user 'no one'"),
        (["status", "--watch", "--interval", "0"], "--interval: '0' must be more than zero"),
        (["health", "--timeout", "soon"], "--timeout: 'soon'"),
        (["doctor", "--as", "no one"], "--as: this host has no user 'no one'"),
        (["infer", "m", "--timeout", "soon"], "--timeout: 'soon' is not a time"),
        (["infer", "m", "--header", "x-key: secret=="], "--header: write it as NAME=VALUE"),
        (["infer", "m", "--header", "secret"], "--header: write it as NAME=VALUE"),
        (["infer", "m", "--sequence", "", "--start"], "--sequence: the value is empty"),
        (["infer", "m", "--save", ""], "--save: the value is empty"),
        (["check-config", ""], "--config: the value is empty"),
        (["check-config", "--config", ""], "--config: the value is empty"),
        (["status", "--timeout", ""], "--timeout"),
        (["status", "--socket", "x" * 103], "--socket"),
        (["check-config", "--upstream", "http://u:secret@host"], "--upstream: an address cannot"),
    ],
)
def test_a_bad_value_names_its_flag(run, arguments, cause):
    result = run(*arguments)
    assert (result.returncode, result.stdout) == (USAGE, "")
    assert cause in result.stderr
    assert "secret" not in result.stderr


def test_output_that_cannot_be_written_is_a_failure(run):
    with open("/dev/full", "w") as full:
        result = run("check-config", stdout=full)
    assert result.returncode == 1
    assert "No space left on device" in result.stderr
