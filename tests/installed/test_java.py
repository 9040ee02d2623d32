"""The Maven artifact, as a dependency of another project."""

import re

from installed.readme import readme_example
from support import ROOT

LIBRARY = ROOT / "client-stubs/java"
POM = """
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>newcomer</groupId>
  <artifactId>newcomer</artifactId>
  <version>1</version>
  <properties><maven.compiler.release>17</maven.compiler.release></properties>
  <dependencies>{dependency}</dependencies>
</project>
"""
COMPILE = "org.apache.maven.plugins:maven-compiler-plugin:3.14.1:compile"
RUN = "org.codehaus.mojo:exec-maven-plugin:3.6.4:exec"


def test_the_readme_shows_the_example():
    assert readme_example("java") == (LIBRARY / "examples/Basic.java").read_text()


def test_the_example_runs_from_the_installed_artifact(outside, clone, triton, daemon):
    project = outside("java")
    project.run("git", "clone", "--quiet", clone.url, "clone")
    install = re.search(r"`(mvn .*?)`", (LIBRARY / "README.md").read_text())[1]
    project.run(*install.split(), cwd="clone")
    project.run("rm", "-rf", "clone")

    project.write("pom.xml", POM.format(dependency=readme_example("java", "xml")))
    project.write("src/main/java/Basic.java", readme_example("java"))
    triton.load("simple")
    program = ["-Dexec.executable=java", "-Dexec.args=-cp %classpath Basic"]
    output = project.path / "printed"
    environment = {"TENSORLEASE_SOCKET": daemon.socket}
    project.run("mvn", COMPILE, RUN, *program, f"-Dexec.outputFile={output}", env=environment)
    assert output.read_text().splitlines() == [str([*range(0, 32, 2)]), "0", "10", "20"]
    daemon.wait_until_empty()
