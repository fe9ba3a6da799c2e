"""The hooks of each host, translated into calls of the engine."""
