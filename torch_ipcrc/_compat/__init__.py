"""Every use of a private name of PyTorch or of the standard library."""
