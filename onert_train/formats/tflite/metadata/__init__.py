"""TFLITE_METADATA, and the zip of the files that it names."""
