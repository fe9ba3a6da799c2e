"""The numerics that all front ends share. `engine.Engine` is the way in."""
