"""No language passes by not being run."""

SCRIPT = """
{name}_environment() {{ :; }}
{name}_missing() {{ echo '{missing}'; }}
{name}_setup() {{ :; }}
{name}_lint() {{ {lint}; echo linted; }}
"""


def add_language(checkout, name, *, missing="", lint="true"):
    script = SCRIPT.format(name=name, missing=missing, lint=lint)
    (checkout / f"scripts/languages/{name}.sh").write_text(script)
    (checkout / "client-stubs" / name).mkdir(parents=True)
    (checkout / "client-stubs" / name / "source").touch()


def test_a_missing_toolchain_is_the_last_word_and_fails_in_ci(checkout, dev):
    add_language(checkout, "zig", missing="Zig 1")
    done = dev("lint", "client-stubs")
    assert done.returncode == 0
    assert "SKIPPED zig: it needs Zig 1" in done.stderr.splitlines()[-1]

    done = dev("lint", "client-stubs", require_languages="1")
    assert done.returncode == 1
    assert "zig needs Zig 1" in done.stderr


def test_a_step_fails_at_its_first_error_and_the_others_go_on(checkout, dev):
    add_language(checkout, "nim")
    add_language(checkout, "zig", lint="false")
    done = dev("lint", "client-stubs")
    assert done.returncode == 1
    assert done.stderr.splitlines() == ["[nim] linted", "dev: failed: zig"]


def test_only_the_languages_of_the_paths_are_linted(checkout, dev):
    add_language(checkout, "nim")
    add_language(checkout, "zig", lint="false")
    assert dev("lint", "client-stubs/nim").stderr.splitlines() == [
        "[nim] linted",
        "dev: lint passed",
    ]
