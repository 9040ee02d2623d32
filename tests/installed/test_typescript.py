"""The npm tarball in a user's project."""

import shutil

from installed.readme import readme_example
from support import ROOT

LIBRARY = ROOT / "client-stubs/typescript"


def test_the_readme_works_with_the_tarball(outside, clone, tmp_path, triton, daemon):
    own_clone = tmp_path / "clone"  # Packing builds in it.
    for folder in ("proto", "client-stubs/typescript"):
        shutil.copytree(clone.path / folder, own_clone / folder)
    project = outside("typescript")
    project.run("npm", "init", "--yes")
    env = {"CLONE": str(own_clone), "npm_config_prefer_offline": "true"}
    project.run("sh", "-ec", readme_example("typescript", "sh"), env=env)
    shutil.rmtree(own_clone)

    for name in ("main.mjs", "main.mts"):
        project.write(name, readme_example("typescript", "ts"))
    types = ["--types", "node", "--typeRoots", LIBRARY / "node_modules/@types"]
    compiler = LIBRARY / "node_modules/.bin/tsc"
    project.run(compiler, "--noEmit", "--strict", "--module", "nodenext", *types, "main.mts")

    triton.load("simple")
    printed = project.run("node", "main.mjs", env={"TENSORLEASE_SOCKET": daemon.socket})
    rows = [range(2, 33, 2), [10] * 16, [11] * 16, [12] * 16]
    assert printed.splitlines() == [" ".join(map(str, row)) for row in rows]
