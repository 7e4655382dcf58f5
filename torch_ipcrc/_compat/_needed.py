"""The checks without which the package does not import."""

from . import _reductions, _storages

CHECKS = _storages.ipc_methods, _reductions.wire_form
