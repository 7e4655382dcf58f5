"""The examples in the docs run, and the docs name every setting and call."""

import re
import sys

import pytest
from peers import ROOT, run_command

import torch_ipcrc as ipcrc
from torch_ipcrc import _settings

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": source
    for page in PAGES
    for number, source in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(name, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(EXAMPLES[name])
    assert "Traceback" not in run_command([sys.executable, script]).stderr


def test_the_docs_list_exactly_the_settings():
    listed = re.findall(
        r"^\| `TORCH_IPCRC_(\w+)`", (ROOT / "docs/settings.md").read_text(), re.MULTILINE
    )
    assert sorted(name.lower() for name in listed) == sorted(_settings.Settings._fields)


def test_the_docs_name_every_public_call():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in ipcrc.__all__ if f"`{name}" not in page] == []
