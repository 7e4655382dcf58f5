"""The CUDA driver through ctypes, whether it is the real one or the stand-in."""

import contextlib
import ctypes
import enum
import functools
import itertools
import mmap
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import torch


class Error(enum.IntEnum):
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    INVALID_CONTEXT = 201
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    ALREADY_REGISTERED = 712
    NOT_SUPPORTED = 801
    CAPTURE_UNSUPPORTED = 900
    CAPTURE_INVALIDATED = 901
    CAPTURE_UNJOINED = 904


@functools.cache
def driver():
    return ctypes.CDLL("libcuda.so.1")


def result_of(name, *arguments):
    """The call's error code. Integers are passed as 64 bits, and streams as their handles."""
    plain = (getattr(argument, "cuda_stream", argument) for argument in arguments)
    return getattr(driver(), name)(*(c_uint64(a) if isinstance(a, int) else a for a in plain))


def call(name, *arguments):
    result = result_of(name, *arguments)
    assert result == 0, f"{name} gave CUDA error {result}"


def output_of(name, *arguments, kind=c_uint64):
    """For a call that writes through its first argument."""
    output = kind()
    call(name, byref(output), *arguments)
    return output.value


def contexts():
    """The devices on which this process has a context."""
    call("cuInit", 0)
    flags, active, found = c_int(), c_int(), []
    for device in range(output_of("cuDeviceGetCount", kind=c_int)):
        call("cuDevicePrimaryCtxGetState", device, byref(flags), byref(active))
        found += [device] * active.value
    return found


@functools.cache
def _gates():
    """Pinned for good, since unpinning waits for the GPU."""
    words = (c_uint64 * 4096).from_buffer(mmap.mmap(-1, 4096 * 8))
    call("cuMemHostRegister_v2", c_void_p(ctypes.addressof(words)), c_size_t(4096 * 8), 3)
    return words, itertools.count()


def hold(stream=None):
    """Holds back what is queued on a stream from now on. Returns the function that lets it go.

    On a GPU, run each kernel once beforehand: loading one waits for every stream.
    """
    stream = stream or torch.cuda.current_stream()
    with torch.cuda.device(stream.device):
        # This gives the thread a context.
        torch.cuda.mem_get_info()
        words, unused = _gates()
        index = next(unused)
        word = output_of("cuMemHostGetDevicePointer_v2", words, 0) + 8 * index
        call("cuStreamWaitValue64_v2", stream, word, 1, 0)
    return functools.partial(words.__setitem__, index, 1)


@contextlib.contextmanager
def held(stream=None):
    """Nothing that is queued on the stream inside this runs before its end."""
    let_go = hold(stream)
    try:
        yield
    finally:
        let_go()
