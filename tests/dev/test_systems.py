"""On a system that it cannot serve, ./dev says so before it installs anything."""

import subprocess

import pytest

from api.namespaces import with_own_mounts


def dev_on(system, checkout, *arguments):
    name, version = system.split()
    (checkout / "os-release").write_text(f'ID={name}\nVERSION_ID="{version}"\n')
    wrapper = with_own_mounts("mount --bind os-release /etc/os-release")
    command = [*wrapper, "./dev", *arguments]
    return subprocess.run(command, cwd=checkout, capture_output=True, text=True)


@pytest.mark.parametrize("command", ["demo", "test", "build"])
@pytest.mark.parametrize("system", ["ubuntu 24.04", "rhel 9.4", "debian 11"])
def test_another_system_is_told_what_to_do(checkout, system, command):
    result = dev_on(system, checkout, command)
    assert result.returncode == 1
    assert result.stderr.startswith(f"dev: this is {system}, and ./dev needs Debian 12 or 13.")
    assert "docs/install.md" in result.stderr


def test_help_works_anywhere(checkout):
    assert dev_on("rhel 9.4", checkout, "help").stdout.startswith("Usage:")


def test_a_release_is_not_built_on_a_later_glibc(checkout):
    result = dev_on("debian 13", checkout, "dist")
    assert result.returncode == 1
    assert "use Debian 12" in result.stderr
