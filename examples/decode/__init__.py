"""A language model's decode loop, compiled as one call and written as one ONNX file."""
