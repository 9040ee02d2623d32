"""The Go module in a user's project."""

from installed.readme import readme_example


def test_the_readme_works_with_a_clone(outside, clone, triton, daemon):
    project = outside("go")
    project.run("go", "mod", "init", "example.invalid/app")
    project.run("sh", "-ec", readme_example("go", "sh"), env={"CLONE": str(clone.path)})
    project.write("main.go", readme_example("go"))
    # Everything else was downloaded for the library, and the library itself must never be.
    project.run("go", "mod", "tidy", env={"GOPROXY": "off", "GOSUMDB": "off"})

    triton.load("simple")
    printed = project.run("go", "run", ".", env={"TENSORLEASE_SOCKET": daemon.socket})
    doubles = " ".join(str(2 * number) for number in range(1, 17))
    assert printed.splitlines() == [f"[{doubles}]", "10", "11", "12"]
