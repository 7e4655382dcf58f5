"""Keeps NCCL from registering the buffers of captured collectives on some ranks only.

NCCL registers such a buffer if it lies in one extent, and each rank decides that alone. Ranks that
decide differently hang, or run different protocols against each other.
"""

import re
import warnings
from collections.abc import MutableMapping

VARIABLE = "NCCL_GRAPH_REGISTER"


def make_safe(environ: MutableMapping[str, str], fixed_segments: bool) -> None:
    """NCCL reads the variable at its first captured collective, and prefers it to ``nccl.conf``."""
    if fixed_segments:
        return
    text = environ.get(VARIABLE, "").strip()
    # Exactly "0", which is what Megatron compares it with.
    environ[VARIABLE] = "0"
    # NCCL parses it with strtoll, so that a word such as "true" means 0.
    if re.match(r"[+-]?(0[xX]0*[1-9a-fA-F]|0*[1-9])", text):
        warnings.warn(
            f"{VARIABLE}={text} is changed to 0, because a tensor may lie in one extent on one "
            "rank and in several on another, and NCCL would then hang. To keep it, set "
            "TORCH_IPCRC_FIXED_SEGMENTS=1 on every rank.",
            RuntimeWarning,
            stacklevel=3,
        )
