from precision_plugin._autocast.regions import Region, drop_stale_casts
from precision_plugin._released._leftovers import follow_autocast, follow_weight
