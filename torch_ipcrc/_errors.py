"""The exceptions of sharing."""


class IpcError(RuntimeError):
    """A message could not be sent or opened."""

    __module__ = "torch_ipcrc"


class StaleMessageError(IpcError):
    """The message's block has been freed, or a strict ticket has no reads left."""

    __module__ = "torch_ipcrc"


class PeerGoneError(IpcError):
    """A process that the call needs has ended."""

    __module__ = "torch_ipcrc"


class BadMessageError(IpcError):
    """The bytes are not a message, or are damaged."""

    __module__ = "torch_ipcrc"


class PeerTimeoutError(IpcError, TimeoutError):
    """A process that the call needs is alive, and did not answer in time."""

    __module__ = "torch_ipcrc"


class IncompleteUpdateError(IpcError):
    """A publication's last write was not completed."""

    __module__ = "torch_ipcrc"
