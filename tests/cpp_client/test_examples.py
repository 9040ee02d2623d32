"""The C++ examples give the right answers, and the README and the manual quote them."""

import os
import re
import subprocess
import textwrap

import pytest

from support import BUILD, DEADLINE, ROOT

CLIENT = "client-stubs/cpp"
PIXELS = 1080 * 1920 * 3
EXAMPLES = {
    "basic": (["simple"], ["7 + 7 = 14", "5 - 3 = 2"]),
    "grpc_only": (["simple"], ["OUTPUT0 = 8", "OUTPUT1 = 2"]),
    "camera": (["image_sum"], [f"frame {frame}: {frame * PIXELS}" for frame in range(10)]),
    "pipeline": (["detector", "box_sums"], ["sums: 6", "sums: 6 22 38"]),
    "sequence": (["running_sum"], [f"sum so far: {total}" for total in (1, 3, 6, 10)]),
    "stream": (["repeat"], ["part 0", "part 1", "part 2"]),
}


def run(example, socket):
    return subprocess.run(
        [BUILD / CLIENT / "examples" / example],
        env={**os.environ, "TENSORLEASE_SOCKET": str(socket)},
        capture_output=True,
        text=True,
        timeout=DEADLINE,
        check=False,
    )


@pytest.mark.parametrize(
    "example", sorted(source.stem for source in (ROOT / CLIENT / "examples").glob("*.cc"))
)
def test_example_is_right_and_leaves_nothing(example, triton, daemon):
    models, expected = EXAMPLES[example]
    triton.load(*models)
    result = run(example, daemon.socket)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == expected
    daemon.wait_until_empty()


def test_example_says_what_to_do_without_a_daemon(tmp_path):
    result = run("basic", tmp_path / "none")
    assert result.returncode == 1
    assert f"'{tmp_path}/none'" in result.stderr
    assert "tensorlease serve" in result.stderr


def test_readme_shows_the_basic_example():
    (shown,) = re.findall(r"```cpp\n(.*?)```", (ROOT / CLIENT / "README.md").read_text(), re.DOTALL)
    assert textwrap.indent(shown, "  ") in (ROOT / CLIENT / "examples/basic.cc").read_text()


def test_the_manual_quotes_the_examples():
    examples = "".join(path.read_text() for path in (ROOT / CLIENT / "examples").glob("*.cc"))
    snippets = re.findall(r"```cpp\n(.*?)```", (ROOT / "docs/cpp.md").read_text(), re.DOTALL)
    assert snippets
    for snippet in snippets:
        assert textwrap.indent(snippet, "  ") in examples


def test_public_headers_need_only_the_standard_library():
    for header in (ROOT / CLIENT / "include/tensorlease").glob("*.h"):
        for included in re.findall(r'#include [<"](.*?)[>"]', header.read_text()):
            assert re.fullmatch(r"\w+|tensorlease/\w+\.h", included), header
