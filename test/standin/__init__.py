"""A stand-in CUDA, which gives PyTorch's CUDA build two devices. See docs/testing.md."""

import ctypes

# Whether this process has it preloaded.
ACTIVE = hasattr(ctypes.CDLL(None), "standin_unsupported")
