"""The .tflite and .circle formats: two dialects of one FlatBuffer schema."""
