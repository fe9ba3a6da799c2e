"""Finds the modules whose float16 forward overflows, and has them go on in float32."""
