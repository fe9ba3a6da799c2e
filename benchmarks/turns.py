"""Compares whole batches under several plugins, where the difference is a few percent."""

import functools
from collections.abc import Callable, Sequence
from statistics import median, quantiles

import pytorch_lightning as pl
from greenlet import getcurrent, greenlet
from measuring import BatchClock, trainer


class _Turn(BatchClock):
    """Hands the thread back after each few batches, and with it their median time."""

    def on_train_batch_start(self, *_: object) -> None:
        super().on_train_batch_start()
        if len(self.starts) == 8:
            getcurrent().parent.switch(median(self.times(warm_up=2)))
            self.starts = []


def take(plugins: Sequence[object], make: Callable[[], pl.LightningModule], epochs: int) -> list[list[float]]:
    """A batch's time under each plugin, turn by turn.

    The fits are coroutines on one thread, so the machine's drift, which is larger than the
    differences sought here, reaches all of them alike.
    """
    fits = []
    for plugin in plugins:
        pl.seed_everything(0, verbose=False)
        fits.append(greenlet(functools.partial(trainer(plugin, max_epochs=epochs, callbacks=[_Turn()]).fit, make())))
    turns = []
    while not fits[0].dead:
        turns.append([fit.switch() for fit in fits])
    return [list(times) for times in zip(*turns[2:-1], strict=True)]  # the first turns search for a scale


def ratio(times: list[float], others: list[float]) -> str:
    """The median of the turns' ratios, with its quartiles."""
    return "{1:.3f} ({0:.3f} to {2:.3f})".format(*quantiles(a / b for a, b in zip(times, others, strict=True)))
