"""Replaces itself with the compiled module, which ``_native.pyi`` describes."""

import os
import sys

import torch

from . import _build
from ._build import _toolchain
from ._compat import _needed
from ._settings import settings

# These come first, since the compile takes a minute.
_toolchain.check_supported()
for _check in _needed.CHECKS:
    _check.require(ImportError)

_module = _build.load(_build.source_folder())
_module.configure(
    settings().allow_uids,
    settings().message_ttl,
    settings().stream_timeout,
    settings().fixed_segments,
    os.fsencode(settings().dir),
)
if settings().memory == "classic":
    _module.make_default_always_classic()
if torch.version.cuda is not None:
    _module.configure_cuda(settings().cublas, settings().pinned, settings().poll_streams)
    if (_idle_mb := settings().pinned_idle_mb) is not None:
        _module.set_pinned_idle_limit(_idle_mb * 2**20)
sys.modules[__name__] = _module
