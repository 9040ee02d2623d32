"""The C++ library in another project, by the README's own lines, with nothing but protobuf."""

import re
import shlex
from pathlib import Path

import pytest

from installed.readme import readme_blocks, readme_example
from support import BUILD, ROOT

HEAD = """
cmake_minimum_required(VERSION 3.25)
project(my_app LANGUAGES CXX)
add_executable(my_app basic.cc)
"""
LIBRARIES = {"libtensorlease_client.a", "libtensorlease_proto.a"}
# The daemon finds each of its libraries in one of these ways.
HIDDEN = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("PkgConfig", "Boost", "fmt")]
# This type of build has no flags, and so does not spend time optimising.
QUICK = {"CMAKE_BUILD_TYPE": "None", "CMAKE_GENERATOR": "Ninja", "CMAKE_BUILD_PARALLEL_LEVEL": "2"}


@pytest.fixture
def project(outside):
    return outside("cpp")


def build_and_run(project, daemon, lines, *flags):
    project.write("app/CMakeLists.txt", HEAD + lines)
    project.write("app/basic.cc", (ROOT / "client-stubs/cpp/examples/basic.cc").read_text())
    project.run("cmake", "-S", "app", "-B", "build", *HIDDEN, *flags, env=QUICK)
    project.run("cmake", "--build", "build", env=QUICK)

    daemon.triton.load("simple")
    answers = project.run(project.path / "build/my_app", env={"TENSORLEASE_SOCKET": daemon.socket})
    assert answers.splitlines() == ["7 + 7 = 14", "5 - 3 = 2"]
    assert "grpc" not in project.run("ldd", "build/my_app")
    assert {path.name for path in project.path.rglob("*.a")} == LIBRARIES


def test_fetch_content(project, clone, daemon):
    lines = readme_example("cpp", "cmake").replace("URL_OF_A_CLONE", clone.url)
    build_and_run(project, daemon, lines)
    project.run("cmake", "--install", "build", "--prefix", "installed")
    assert not (project.path / "installed").exists(), "our files went along with the project's"


def test_find_package(project, daemon):
    """The library is that of the tests' own build, since compiling it again takes long."""
    project.run("cmake", "--install", BUILD, "--component", "client", "--prefix", "installed")
    project.run("mv", "installed", "moved")
    for file in project.path.glob("moved/**/*.cmake"):
        assert str(ROOT) not in file.read_text(), file

    # A project that asks for an earlier release gets this one too.
    lines = "find_package(tensorlease 0.1 REQUIRED)\n" + readme_blocks("cpp", "cmake")[1]
    build_and_run(project, daemon, lines, f"-DCMAKE_PREFIX_PATH={project.path / 'moved'}")


def test_a_build_without_the_daemon_makes_and_installs_only_the_library(project, clone):
    project.run("git", "clone", "--quiet", clone.url, ".")
    configure, build, install = map(shlex.split, readme_example("cpp", "sh").splitlines())
    project.run(*configure, *HIDDEN, env=QUICK)
    planned = re.findall(r"Linking .* (\S+)", project.run(*build, "--", "-n"))
    assert {Path(file).name for file in planned} == LIBRARIES

    for file in planned:
        project.write(f"build-client/{file}", "")
    project.run(*install[:-1], "installed")
    installed = project.path / "installed"
    assert {folder.name for folder in installed.iterdir()} == {"include", "lib"}
    assert list(installed.rglob("tensorlease-config.cmake"))
