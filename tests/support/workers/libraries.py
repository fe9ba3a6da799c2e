"""Trains, saves, reloads and predicts through a library that builds its own Trainer. It writes what it saw as JSON."""

import contextlib
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import precision_plugin

PRECISION = "bf16-true"
QUIET = dict(accelerator="cpu", enable_progress_bar=False, enable_model_summary=False)
WAVE = np.sin(np.arange(300) / 3).astype("float32")

# Each function trains and saves, and returns its predictions, the truth, and a function that reloads and predicts.


def darts(plugins):
    from darts import TimeSeries
    from darts.models import NBEATSModel

    options = QUIET | plugins | (dict(precision=PRECISION) if plugins else {})
    model = NBEATSModel(24, 6, num_stacks=2, layer_widths=32, n_epochs=15, random_state=0, pl_trainer_kwargs=options)
    model.fit(TimeSeries.from_values(WAVE[:-6])).save("saved/model.pt")
    return model.predict(6).values(), WAVE[-6:], lambda: NBEATSModel.load("saved/model.pt").predict(6).values()


def neuralforecast(plugins):
    from neuralforecast import NeuralForecast
    from neuralforecast.models import MLP

    model = MLP(6, 24, hidden_size=32, max_steps=200, windows_batch_size=64, logger=False, **QUIET, **plugins)
    forecast = NeuralForecast([model], freq=1)
    forecast.fit(pd.DataFrame(dict(unique_id="wave", ds=np.arange(294), y=WAVE[:-6])))
    forecast.save("saved")
    return forecast.predict()["MLP"], WAVE[-6:], lambda: NeuralForecast.load("saved").predict()["MLP"]


def pytorch_tabular(_):
    from pytorch_tabular import TabularModel, config, models

    table = pd.DataFrame(np.random.default_rng(0).normal(size=(512, 4)), columns=list("abcd")).eval("y = a - b")
    model = TabularModel(
        data_config=config.DataConfig(target=["y"], continuous_cols=list("abcd")),
        model_config=models.CategoryEmbeddingModelConfig(task="regression", layers="32-32", learning_rate=1e-2),
        optimizer_config=config.OptimizerConfig(),
        # The progress bar holds the Trainer, and is saved with the model.
        trainer_config=config.TrainerConfig(max_epochs=10, accelerator="cpu", progress_bar="rich"),
    )
    model.fit(table)
    model.save_model("saved")
    return model.predict(table), table["y"], lambda: TabularModel.load_model("saved").predict(table)


def flat(values):
    return np.asarray(values).ravel().tolist()


library, *ways = sys.argv[1:]
seen = {}
for way in ways:
    Path(way, "saved").mkdir(parents=True)
    plugins = dict(plugins=[precision_plugin.AmpPrecision(PRECISION)]) if way == "plain" else {}
    with contextlib.chdir(way):
        with precision_plugin.enable(PRECISION) if way == "enabled" else contextlib.nullcontext():
            predicted, truth, reload = globals()[library](plugins)
            seen[way] = dict(predicted=flat(predicted), truth=flat(truth), reloaded=flat(reload()))
        seen[way]["reloaded outside"] = flat(reload())
Path("seen.json").write_text(json.dumps(seen))
