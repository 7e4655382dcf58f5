"""The examples in the docs run, and the docs name every setting and call."""

import re
import sys

import pytest
from peers import ROOT, run_command, torchrun

import torch_ipcrc as ipcrc
from torch_ipcrc import _settings

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": source
    for page in PAGES
    for number, source in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.no_standin("kernels")
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(name, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(EXAMPLES[name])
    launcher = torchrun(2) if EXAMPLES[name].startswith("# torchrun") else []
    done = run_command([sys.executable, *launcher, script], GLOO_SOCKET_IFNAME="lo")
    assert "Traceback" not in done.stderr


def test_the_docs_list_exactly_the_settings():
    listed = re.findall(
        r"^\| `TORCH_IPCRC_(\w+)`", (ROOT / "docs/settings.md").read_text(), re.MULTILINE
    )
    assert sorted(name.lower() for name in listed) == sorted(_settings.Settings._fields)


def test_the_docs_name_every_public_call():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in ipcrc.__all__ if not re.search(rf"`{name}\b", page)] == []


def test_every_link_leads_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [
                    re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
                ]
                assert anchor in anchors, (page.name, file, anchor)
