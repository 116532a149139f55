"""Linear layers with constant weights: ours, ONNX Runtime's and OpenVINO's."""

import os

# ONNX Runtime reports to its makers over the network, unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
