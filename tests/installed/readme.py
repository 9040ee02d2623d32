"""The code that a client's README shows."""

import re

from support import ROOT


def readme_blocks(language, fence=None):
    text = (ROOT / "client-stubs" / language / "README.md").read_text()
    return re.findall(rf"^```{fence or language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def readme_example(language, fence=None):
    return readme_blocks(language, fence)[0]
