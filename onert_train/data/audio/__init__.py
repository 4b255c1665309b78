"""Sound files, and the front ends that turn them into a model's input."""
