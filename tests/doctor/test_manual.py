import re

from support import ROOT


def test_each_text_that_the_manual_lists_is_one_that_the_daemon_has():
    source = "".join(file.read_text() for file in (ROOT / "daemon").rglob("*.cc"))
    messages = re.sub(r'"\s+"', "", source)
    manual = (ROOT / "docs/troubleshooting.md").read_text()
    first_cells = re.findall(r"^\| (`.*?) \|", manual, re.MULTILINE)
    texts = re.findall(r"`(.*?)`", " ".join(first_cells))
    assert len(texts) > 30
    assert [text for text in texts if text not in messages] == []
