"""Searches for the modules to keep in float32, and checks the result on batches that the search did not use."""

from typing import NamedTuple

from torch import nn

from precision_plugin._extras.search import EXACT, Search, outermost
from precision_plugin._extras.trials import Trials


class Advice(NamedTuple):
    kept: list[str]
    error: float  # the largest error over all batches, with the `kept` modules in float32
    unseen: int  # how many of the batches the search did not use
    cut_short: bool  # a search reached its limit of passes, so fewer modules may be enough


def advise(
    root: nn.Module, called: list[str], first: Trials, others: list[Trials], tolerance: float, passes: int
) -> Advice:
    """Search on the `first` batch, and check the resulting advice on the `others`.

    If the advice fails on another batch, the search continues on that batch, and may then only add modules.
    """
    names = [name for name in called if type(root.get_submodule(name)) not in EXACT]
    batch, unseen, kept, cut_short = first, list(others), set[str](), False
    while True:
        search = Search(batch, names, kept, tolerance, passes)
        kept, cut_short = search.kept, cut_short or search.cut_short
        if search.error > tolerance:
            return Advice([], search.error, 0, cut_short)
        errors = {one: max(one.run(outermost(kept))[0]) for one in (first, *others) if one is not batch}
        if not (failed := [one for one in unseen if errors[one] > tolerance]):
            listed = [name for name in names if name in outermost(kept)]
            return Advice(listed, max([search.error, *errors.values()]), len(unseen), cut_short)
        unseen.remove(batch := max(failed, key=errors.__getitem__))
