"""Export to ONNX, and scoring with the result."""
