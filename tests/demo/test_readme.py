"""The README's first screen does what it says."""

import re

from python_client.helpers import run_python
from support import ROOT


def test_the_ten_lines_of_python_give_right_answers(daemon, triton):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    triton.load("simple")
    lines = run_python(daemon, "-c", code)
    assert [line.strip("[]").split() for line in lines] == [["2"] * 16, ["42"] * 16]
