"""What a run does to a model's forward: operator rules for autocast, float32 regions, and the hooks for them."""
