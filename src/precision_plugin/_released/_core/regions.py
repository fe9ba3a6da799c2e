from precision_plugin._autocast.regions import Region, drop_stale_casts, follow_autocast, follow_weight
