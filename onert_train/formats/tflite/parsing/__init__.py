"""The schema of .tflite and .circle files, and their tensors. Knows no operator."""
