"""Replaces itself with the compiled module, which ``_native.pyi`` describes."""

import os
import sys

from . import _build
from ._settings import settings

_module = _build.load(_build.source_folder())
_module.configure(
    settings().allow_uids,
    settings().message_ttl,
    settings().stream_timeout,
    settings().fixed_segments,
    os.fsencode(settings().dir),
)
sys.modules[__name__] = _module
