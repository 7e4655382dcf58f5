"""Sending tensors, by tickets and under PyTorch's own calls. See ``docs/sharing.md``."""

from ._publication import Publication, PublicationRecord, attach, publications, publish
from ._registry import register
from ._tickets import PEER_TIMEOUT, Ticket, drain, receive, revoke_unopened, share, wait_until

__all__ = [
    "PEER_TIMEOUT",
    "Publication",
    "PublicationRecord",
    "Ticket",
    "attach",
    "drain",
    "publications",
    "publish",
    "receive",
    "register",
    "revoke_unopened",
    "share",
    "wait_until",
]
