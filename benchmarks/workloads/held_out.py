"""Programs that nobody has tuned the plugin to."""
