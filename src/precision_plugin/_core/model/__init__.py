"""What is done to a model: casts, half weights, and guarding its running statistics."""
