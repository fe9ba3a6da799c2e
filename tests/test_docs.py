"""The manual's snippets run, and its links and messages are real."""

import inspect
import re
import runpy
from pathlib import Path

import pytest
from test_diagnosis import FAULTS

from precision_plugin import AmpPrecision

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.S)


@pytest.mark.filterwarnings("ignore")
def test_the_readmes_snippets_run():
    Path("readme.py").write_text("\n".join(snippets(PAGES[0])))
    names = runpy.run_path("readme.py")
    assert names["trainer"].global_step > 0 and names["plugin"].backend.startswith("native")
    assert names["loss"] < 0.1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    assert page == PAGES[0] or f"docs/{page.name}" in PAGES[0].read_text()


def test_every_argument_is_documented():
    page = (ROOT / "docs/plugin.md").read_text()
    assert [name for name in inspect.signature(AmpPrecision).parameters if f"`{name}`" not in page] == []


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fault", ["row 28, mask", "sum", "root", "input", "row 32, BCELoss"])
def test_the_troubleshooting_page_quotes_real_messages(one_host, fault):
    def without_figures(text):
        return re.sub(r"-?\d[\d.e+-]*", "#", " ".join(text.replace("\n>", " ").split()))

    with pytest.raises(FloatingPointError) as error:
        one_host.fit(dict(max_consecutive_skips=4), one_host.module(**FAULTS[fault][0]), accelerator="cpu")
    message = str(error.value).split("last good step. ")[1]
    assert without_figures(message) in without_figures((ROOT / "docs/troubleshooting.md").read_text())
