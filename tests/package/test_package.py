"""What the package and `cmake --install` put where, and that the units agree with each other."""

import re
import subprocess

import pytest

from support import BUILD, ROOT, daemon_binary
from support.debian import HOST_RELEASE, output_of

FILES = [
    "bin/tensorlease",
    "include/tensorlease/v1/lane.proto",
    "include/tensorlease/v1/tensorlease.proto",
    "lib/sysusers.d/tensorlease.conf",
    "lib/tmpfiles.d/tensorlease.conf",
    "share/bash-completion/completions/tensorlease",
    "share/doc/tensorlease/examples/tensorlease.yaml",
    "share/doc/tensorlease/install.md",
    "share/fish/vendor_completions.d/tensorlease.fish",
]
UNITS = sorted(file.name for file in ROOT.glob("systemd/tensorlease*"))


def install(prefix):
    for component in ("daemon", "daemon-files"):
        output_of("cmake", "--install", BUILD, "--prefix", prefix, "--component", component)


def test_lintian_finds_nothing(package):
    lintian = ["lintian", "--allow-root", "--no-cfg", "--show-overrides"]
    assert output_of(*lintian, "--fail-on=error,warning", package) == ""


def test_the_package_has_every_part(package):
    listed = re.findall(r"(?m)^-.* \./(.*)$", output_of("dpkg-deb", "--contents", package))
    lib = "lib" if HOST_RELEASE == "bookworm" else "usr/lib"
    assert set(listed) >= {
        *(f"usr/{file}" for file in FILES),
        *(f"{lib}/systemd/system/{unit}" for unit in UNITS),
        "etc/tensorlease/tensorlease.yaml",
        "usr/share/man/man1/tensorlease.1.gz",
        "usr/share/zsh/vendor-completions/_tensorlease",
    }


def test_the_package_has_the_programs_version(package):
    version = output_of("dpkg-deb", "--field", package, "Version")
    assert output_of(daemon_binary(), "--version") == f"tensorlease {version}"


def test_the_build_dependencies_name_every_library_that_dev_installs():
    setup = re.search(r"(?s)setup_build\(\) \{.*?\n\}", (ROOT / "scripts/setup.sh").read_text())[0]
    declared = re.findall(r"(?m)^ ([^\s,]+).*,$", (ROOT / "debian/control").read_text())
    installed = re.findall(r"[\w+-]+-dev\b", setup.replace("$boost", ""))
    assert set(installed) == {name for name in declared if "-dev" in name}


@pytest.mark.parametrize("folder", ["plain", "with space"])
def test_cmake_installs_units_that_fit_the_prefix(tmp_path, folder):
    prefix = tmp_path / folder
    install(prefix)
    assert [file for file in FILES if not (prefix / file).is_file()] == []
    assert output_of(prefix / "bin/tensorlease", "--version").startswith("tensorlease ")

    units = prefix / "lib/systemd/system"
    assert sorted(unit.name for unit in units.iterdir()) == UNITS
    service = (units / "tensorlease.service").read_text().replace(r"\x20", " ")
    config = prefix / "etc/tensorlease/tensorlease.yaml"
    assert f"ExecStart={prefix}/bin/tensorlease serve --config {config} " in service
    verify = ["systemd-analyze", "verify", "--man=no", units / "tensorlease.service"]
    subprocess.run(verify, check=True)


def test_installing_again_keeps_the_settings(tmp_path):
    install(tmp_path)
    config = tmp_path / "etc/tensorlease/tensorlease.yaml"
    assert config.read_text() == (ROOT / "config/tensorlease.yaml").read_text()
    config.write_text("log_level: debug\n")
    install(tmp_path)
    assert config.read_text() == "log_level: debug\n"


@pytest.mark.parametrize("kind", ["service", "socket"])
def test_the_template_has_the_settings_of_the_plain_unit(kind):
    def settings(name):
        lines = (ROOT / "systemd" / name).read_text().splitlines()
        return "\n".join(line for line in lines if not line.startswith(("#", "Description=")))

    template = settings(f"tensorlease@.{kind}").replace("tensorlease@%i", "%i")
    assert template.replace("%i", "tensorlease") == settings(f"tensorlease.{kind}")
