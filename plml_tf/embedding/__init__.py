"""Features of a frozen backbone: the CPU runtime, and their cache on disk."""

import os

# Otherwise ONNX Runtime uploads usage data. It reads this on import, which tf2onnx may trigger.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
