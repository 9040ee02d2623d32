"""The man page and the completions know exactly the commands and flags that --help does."""

import functools
import re

import pytest

from support import ROOT, daemon_binary
from support.debian import output_of

COMPLETIONS = ROOT / "completions"
FLAG = r"(?<![\w-])--[a-z][a-z-]*"

BASH = """
    source /usr/share/bash-completion/bash_completion; source "$1"
    COMP_LINE=$2 COMP_POINT=${#2}
    read -ra COMP_WORDS <<<"${2//=/ = }"
    [[ $2 != *" " ]] || COMP_WORDS+=("")
    COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
    _tensorlease 2>/dev/null; printf '%s\\n' "${COMPREPLY[@]}"
"""

# zsh completes only on a terminal. The shell there prints what it would offer, and exits.
ZSH = r"""
    export SCRIPT=$1 SETUP='
        autoload compinit; compinit -D -u
        ours() { source $SCRIPT; exit }; compdef ours tensorlease
        compadd() {
            local -a found
            (( ${@[(I)-[OAD]]} )) && { builtin compadd "$@"; return }
            builtin compadd -A found "$@"; print -rl -- "" "OFFER "${^found}
        }'
    zmodload zsh/zpty
    zpty shell zsh -f -i
    zpty -w shell 'eval $SETUP'
    zpty -w -n shell "$2"$'\t'
    while zpty -r shell row; do
        [[ $row != OFFER\ * ]] || print -r -- ${${row#OFFER }%%[[:cntrl:]]*}
    done
"""


def offers(shell, line):
    """What the shell offers for the last word of a line."""
    script = COMPLETIONS / f"tensorlease.{shell}"
    command = {
        "bash": ["bash", "-c", BASH, "bash"],
        "zsh": ["zsh", "-f", "-c", ZSH, "zsh"],
        "fish": ["fish", "--no-config", "-c", "source $argv[1]; complete -C $argv[2]"],
    }[shell]
    return {row.split("\t")[0] for row in output_of(*command, script, line).splitlines() if row}


@functools.cache
def commands():
    listing = output_of(daemon_binary(), "--help").split("Commands:\n")[1].split("\n\n")[0]
    found = re.findall(r"(?m)^  (\S+)", listing)
    assert "serve" in found
    return found


@functools.cache
def flags(*command):
    rows = re.findall(r"(?m)^  (-\S+)", output_of(daemon_binary(), *command, "--help"))
    return set(re.findall(FLAG, " ".join(rows)))


def test_the_man_page_describes_every_command_and_flag():
    page = output_of("env", "LC_ALL=C", "man", "--local-file", ROOT / "man/tensorlease.1")
    options, described = re.search(r"(?s)\nOPTIONS\n(.*)\nCOMMANDS(.*)\nSIGNALS\n", page).groups()
    sections = dict(re.findall(r"(?m)^   (\S+)((?:.*\n(?!   \S))*.*)", described))
    assert set(sections) == set(commands())
    assert set(re.findall(FLAG, options)) == flags() | {"--socket"}
    for command, text in sections.items():
        if re.search(r"flags\s+of\s+serve", text):
            text += sections["serve"]
        assert {*re.findall(FLAG, text), "--help", "--socket"} == flags(command), command


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
class TestCompletion:
    def test_commands(self, shell):
        assert offers(shell, "tensorlease ") == set(commands())

    def test_flags(self, shell):
        assert offers(shell, "tensorlease --") == flags()
        for command in commands():
            assert offers(shell, f"tensorlease {command} --") == flags(command), command

    def test_values(self, shell):
        assert offers(shell, "tensorlease serve --log-level w") == {"warning"}

    def test_input_files(self, shell, tmp_path, monkeypatch):
        (tmp_path / "batch.npy").touch()
        monkeypatch.chdir(tmp_path)
        (offer,) = offers(shell, "tensorlease infer detector images=ba")
        assert offer.removeprefix("images=") == "batch.npy"
