"""Which releases of torch this package has been tried with."""

import re

import torch

OLDEST, NEWEST_TRIED = (2, 11), (2, 16)


def release() -> tuple[int, ...]:
    """Major and minor."""
    return tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2])


def is_tried() -> bool:
    """A nightly or a build from source, as ``2.16.0a0+git...``, may differ from its release."""
    is_release = re.fullmatch(r"[\d.]+(\+.*)?", torch.__version__) is not None
    return is_release and OLDEST <= release() <= NEWEST_TRIED


def spell(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


CURE = (
    f"Upgrade torch_ipcrc, or use a release of torch from {spell(OLDEST)} to {spell(NEWEST_TRIED)}."
)
