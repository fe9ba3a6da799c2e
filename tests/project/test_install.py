"""The README's first snippet, run outside the checkout from each kind of install."""

import os
import subprocess
import sys
import sysconfig
import venv
import zipfile

from support import ROOT
from support.pages import snippets

import pytest

pytestmark = [pytest.mark.build, pytest.mark.xdist_group("install")]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    names = zipfile.ZipFile(next(folder.glob("*.whl"))).namelist()
    assert [name for name in names if not name.startswith("precision_plugin") or "simulated" in name] == []
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz")), "git": f"git+{ROOT.as_uri()}"}


@pytest.mark.parametrize(("source", "compiler"), [("wheel", False), ("sdist", True), ("git", True), ("sdist", False)])
def test_the_first_snippet_trains(built, tmp_path, source, compiler):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    quick = {"SKBUILD_CMAKE_BUILD_TYPE": "None"}  # the wheel has been optimised, and it came from the sdist
    environment = os.environ | (quick if compiler else {"CXX": "/no/compiler", "CC": "/no/compiler"})
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", built[source]],
        check=True,
        env=environment,
    )
    # Only now are torch and Lightning lent to it: the build must not need them.
    next(tmp_path.glob("venv/lib/*/site-packages")).joinpath("lent.pth").write_text(sysconfig.get_paths()["purelib"])

    code = snippets(ROOT / "README.md")[0] + "import precision_plugin; print(precision_plugin.__file__)"
    result = subprocess.run(
        [python, "-c", code], capture_output=True, text=True, check=True, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    )
    native = compiler or source == "wheel"
    assert str(tmp_path) in result.stdout and ("native-" in result.stdout) == native
    assert result.stderr.count("runs on torch operations") == (0 if native else 1)
    doctor = subprocess.check_output([tmp_path / "venv/bin/precision-plugin", "doctor"], text=True)
    assert ("install a C++17 compiler" in doctor) != native
    if not compiler:  # the wheels' workflow relies on this script to tell these two apart
        check = subprocess.run([python, ROOT / "scripts/install_check.py", "--no-training"])
        assert (check.returncode == 0) == native
