from precision_plugin._core.stats import Spike
