"""Drawn programs of backward, clip, step and zero_grad, each against float32 without its overflowed steps."""

from support.harness import EXACT
from support.programs import IDS, interpreter, operations, subsets

from hypothesis import given, settings
from hypothesis import strategies as st


@settings(max_examples=250)
@given(
    owners=st.lists(subsets, min_size=3, max_size=3),
    program=st.lists(st.lists(operations, min_size=3, max_size=8), min_size=2, max_size=4),
    plugin=st.sampled_from(
        [EXACT, {**EXACT, "fuse_optimizers": False}, {"precision": "16-mixed"}, {"precision": "16-true"}]
    ),
)
def test_drawn_programs(host, owners, program, plugin):
    module, halvings, left_out = interpreter(host, owners, program)
    oracle = host.fit(None, module, len(program))
    plugin = {**plugin, "growth_interval": 1, "diagnose": False}
    run = host.fit(plugin, interpreter(host, owners, program)[0], len(program))
    for name, expected in oracle.weights.items():
        moved = (expected - oracle.start[name]).norm()
        assert (run.weights[name] - expected).norm() <= (1e-4 if plugin["precision"] == "32-true" else 0.02) * moved
    assert run.plugin.skipped_steps == len(left_out)
    assert {i: run.plugin.get_scale(i) for i in IDS} == {i: 1024 / 2**count for i, count in halvings.items()}
