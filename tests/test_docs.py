"""The docs' code runs, and what they point to exists."""

import pkgutil
import re
import subprocess
import sys

import pytest
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_tutorial_runs_and_its_assertions_hold():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    output = subprocess.check_output([sys.executable, "-c", "\n".join(blocks)], cwd=ROOT, text=True)
    assert output.splitlines()[0] in (ROOT / "docs/tutorial.md").read_text() and "after" in output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        assert not anchor or anchor in re.sub(r"#+ |[^\w\s-]", "", path.read_text().lower()).replace(" ", "-").split()
    source = "".join(path.read_text() for pattern in ("*.py", "itersynth/*.py") for path in ROOT.glob(pattern))
    for arguments in re.findall(r"\b(?:rollout|eval|train_\w+)\.py ([^\n`]*)", text.replace("\\\n", "")):
        for name in re.findall(r"--([a-z-]+)", arguments):
            assert re.search(rf"\b{name.replace('-', '_')}: [^=]*= flag", source), name


def test_each_equation_has_its_function_comment_and_test():
    rows = re.findall(r"^\| ([^|]+) \|.*\| `([\w.]+)` \| `(test_\w+)` \|$", (ROOT / "docs/method.md").read_text(), re.M)
    tests = "".join(path.read_text() for path in ROOT.glob("tests/*.py"))
    assert len(rows) > 15
    for name, function, test in rows:
        assert callable(pkgutil.resolve_name(f"itersynth.{function}")) and f"def {test}(" in tests
        assert name == "Environment" or f"# {name}" in (ROOT / f"itersynth/{function.split('.')[0]}.py").read_text()
