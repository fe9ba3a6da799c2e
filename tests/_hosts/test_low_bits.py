from support.launching import launch, with_libraries

import pytest


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("recipe", ["float8", "four_bits"])
def test_the_recipe_trains_like_float32_and_resumes(recipe, tmp_path, monkeypatch):
    with_libraries(monkeypatch)
    status, log = launch("low_bits.py", tmp_path, recipe)
    assert status == 0, log
