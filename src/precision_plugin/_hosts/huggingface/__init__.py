"""The methods of Accelerate and of transformers' Trainer, as calls of the engine."""
