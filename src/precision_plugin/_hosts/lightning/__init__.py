"""Translates the hooks of Lightning's Trainer and Fabric into calls of the engine."""
