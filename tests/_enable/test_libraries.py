"""The real darts, neuralforecast and pytorch-tabular, against their own runs in float32."""

import json
import re
import sys

from support import ROOT
from support.launching import launch, launch_command, with_libraries
from support.pages import snippets

import pytest
import torch

pytestmark = [pytest.mark.slow, pytest.mark.cpu]


@pytest.mark.parametrize("library", ["darts", "neuralforecast", "pytorch_tabular"])
def test_a_library_trains_saves_reloads_and_predicts(library, tmp_path, monkeypatch):
    with_libraries(monkeypatch)
    ways = ["float32", "enabled", *(["plain"] if library != "pytorch_tabular" else [])]  # it takes no objects
    status, log = launch("libraries.py", tmp_path, library, *ways)
    assert status == 0, log
    seen = json.loads((tmp_path / "seen.json").read_text())

    def distance(way, name, other="truth"):
        return (torch.tensor(seen[way][name]) - torch.tensor(seen[way][other])).abs().mean()

    assert (wanted := distance("float32", "predicted")) < 0.2, "the oracle did not learn"
    for way in ways[1:]:
        assert seen[way]["predicted"] != seen["float32"]["predicted"]
        assert distance(way, "predicted") < 1.2 * wanted + 0.01
        assert distance(way, "reloaded outside", "predicted") < 0.01
    assert seen["enabled"]["reloaded"] == seen["enabled"]["predicted"]
    assert seen.get("plain", seen["enabled"])["predicted"] == seen["enabled"]["predicted"]
    files = [path for path in (tmp_path / "enabled").rglob("*") if path.is_file()]
    assert files and [path for path in files if re.search(rb"precision_plugin\.", path.read_bytes())] == []


def test_the_manuals_program_runs_and_says_what_the_manual_quotes(tmp_path, monkeypatch):
    """Here darts is imported before anything of ours."""
    with_libraries(monkeypatch)
    page = ROOT / "docs/libraries.md"
    (tmp_path / "page.py").write_text("\n".join(snippets(page)))
    assert launch_command([sys.executable, "page.py"], tmp_path)[0] == 0
    assert re.search("^> (.*)", page.read_text(), re.M)[1] in (tmp_path / "command.log").read_text()
