import re
import runpy
from pathlib import Path

import pytest
import torch
from support import load_module

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def test_the_example_in_the_readme(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    example = load_module(tmp_path / "readme_example.py", code)
    torch.testing.assert_close(example.out, example.x.exp())
    expected = torch.nn.functional.gelu(example.layer(example.x))
    torch.testing.assert_close(example.direct, expected)
    torch.testing.assert_close(example.compiled, expected)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\(([^)#:]+)[)#]", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_setting_is_listed():
    source = "".join(file.read_text() for file in (ROOT / "pypto_ops").rglob("*.py"))
    read = set(re.findall(r'"(PYPTO_[A-Z_]+)"', source))
    listed = set(re.findall(r"`(PYPTO_[A-Z_]+)`", (ROOT / "docs" / "settings.md").read_text()))
    assert read == listed


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "write_api.py"))
    assert script["PAGE"].read_text() == script["page"](), "run python docs/write_api.py"
