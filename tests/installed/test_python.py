"""The Python package from a git URL. tests/python_client/test_environments.py has the wheel."""

import shlex
import sys

from installed.readme import readme_example


def test_pip_installs_it_from_a_git_url(outside, clone, triton, daemon):
    project = outside("python")
    python = project.path / "venv/bin/python"
    (line,) = [line for line in readme_example("python", "sh").splitlines() if "git+" in line]
    requirement = shlex.split(line)[2].replace("URL_OF_A_CLONE", clone.url)
    project.run(sys.executable, "-m", "venv", "--without-pip", "venv")
    project.run(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", requirement
    )

    triton.load("simple")
    project.write("example.py", readme_example("python") + "print(tensorlease.__file__)")
    output = project.run(python, "example.py", env={"TENSORLEASE_SOCKET": daemon.socket})
    *answers, origin = output.splitlines()
    assert [set(line.strip("[]").split()) for line in answers] == [{"2"}, {"10"}, {"11"}, {"12"}]
    assert origin.startswith(str(project.path / "venv"))
