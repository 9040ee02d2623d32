"""The crate, as a dependency by git URL."""

from installed.readme import readme_example
from support import ROOT

CRATE = ROOT / "client-stubs/rust"
PACKAGE = '[package]\nname = "newcomer"\nedition = "2024"\n\n'


def test_the_readme_shows_the_example():
    assert readme_example("rust") == (CRATE / "examples/basic.rs").read_text()


def test_the_example_runs_from_a_git_url(outside, clone, triton, daemon):
    project = outside("rust")
    dependencies = readme_example("rust", "toml").replace("file:///path/to/tensorlease", clone.url)
    project.write("Cargo.toml", PACKAGE + dependencies)
    project.write("src/main.rs", readme_example("rust"))
    # With the same versions, the dependencies that are compiled already will do.
    project.write("Cargo.lock", (CRATE / "Cargo.lock").read_text())
    triton.load("simple")

    environment = {"TENSORLEASE_SOCKET": daemon.socket, "PROTOC": "/no/protoc"}
    printed = project.run("cargo", "run", env=environment)
    assert printed.splitlines() == [str([value] * 16) for value in (2, 10, 11, 12)]
    assert f"git+{clone.url}#{clone.commit}" in (project.path / "Cargo.lock").read_text()
    daemon.wait_until_empty()
