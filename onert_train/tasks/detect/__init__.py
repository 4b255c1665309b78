"""Object detection: the task, and a module for each family of detectors."""
