"""The operator table, and a part of the sweep that checks it against float32."""

from support.launching import launch

import pytest
import torch

from precision_plugin._autocast import rules
from precision_plugin._shims.autograd import overloads


@pytest.mark.both
def test_the_oracle_finds_faults_under_torchs_autocast_and_none_under_ours(tmp_path):
    pytest.importorskip("expecttest")  # which torch's samples of operators import
    code, log = launch("drawn_operators.py", tmp_path, device={})
    assert code == 0, log


def test_each_name_in_the_table_is_an_operator_with_one_rule():
    names = [name for name, _ in rules.by_name()]
    assert len(names) == len(set(names))
    unknown = {name for name in names if not (overloads(name) or name.endswith("_") or "::" in name)}
    assert unknown == ({"cholesky", "qr"} if torch.__version__ >= "2.14" else set())
