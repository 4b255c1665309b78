"""The schema of .onnx files, and their graphs and tensors. Knows no operator."""
