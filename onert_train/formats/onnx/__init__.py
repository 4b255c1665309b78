"""The .onnx format. Files are read and written without the `onnx` package."""
