"""What is done to a model's forward: autocast's rules, float32 regions, and the hooks for them."""
