"""The stand-in CUDA refuses what a driver refuses: memory, contexts and processes."""

import os
import shlex
import subprocess

import pytest
from peers import run_python

from torch_ipcrc._build import _toolchain

pytestmark = pytest.mark.standin

PREAMBLE = """
import ctypes, struct
from ctypes import byref, c_int
from libcuda import Error, call, output_of, result_of

PAGE, READ, READ_WRITE, DESCRIPTOR = 2 * MIB, 1, 3, 1

def enter(device):
    call("cuCtxSetCurrent", output_of("cuDevicePrimaryCtxRetain", device))

def kind(device):
    return struct.pack("4i16x", 1, DESCRIPTOR, 1, device)

def create(size=PAGE, device=0):
    return output_of("cuMemCreate", size, kind(device), 0)

def reserve(size=PAGE):
    return output_of("cuMemAddressReserve", size, 0, 0, 0)

def grant(address, device, access=READ_WRITE):
    call("cuMemSetAccess", address, PAGE, struct.pack("3i", 1, device, access), 1)

def mapped(handle):
    call("cuMemMap", address := reserve(), PAGE, 0, handle, 0)
    grant(address, 0)
    return address

def write(address, value=1):
    call("cuMemsetD8Async", address, value, 8, None)
    return result_of("cuCtxSynchronize")

def read(address):
    return output_of("cuMemcpy", address, 1)

call("cuInit", 0)
"""


@pytest.mark.parametrize(
    "use",
    [
        "call('cuMemsetD8Async', gone, 0, 8, None)",
        "call('cuMemcpyAsync', kept, gone, 8, None)",
        "call('cuMemcpyAsync', gone, kept, 8, None)",
        "call('cuGraphLaunch', executable, stream)",
    ],
)
def test_an_unmapped_address_is_an_error_that_sticks(run, use):
    run(
        """
        enter(0)
        kept, gone, stream = mapped(create()), mapped(create()), output_of("cuStreamCreate", 1)
        call("cuStreamBeginCapture_v2", stream, 0)
        call("cuMemsetD8Async", gone, 0, 8, stream)
        call("cuStreamEndCapture", stream, byref(graph := ctypes.c_void_p()))
        executable = output_of("cuGraphInstantiateWithFlags", graph, 0)
        eval(use), call("cuCtxSynchronize")
        call("cuMemUnmap", gone, PAGE)
        eval(use)
        assert [result_of("cuCtxSynchronize") for _ in range(2)] == [Error.ILLEGAL_ADDRESS] * 2
        assert result_of("cuMemsetD8Async", kept, 0, 8, None) == Error.ILLEGAL_ADDRESS
        """,
        use=use,
    )


def test_an_unmap_does_not_wait_for_the_work_that_it_breaks(run):
    run(
        """
        enter(0)
        address = mapped(create())
        with held():
            call("cuMemsetD8Async", address, 0, 8, None)
            call("cuMemUnmap", address, PAGE)
            assert result_of("cuStreamQuery", None) == Error.NOT_READY
        assert result_of("cuCtxSynchronize") == Error.ILLEGAL_ADDRESS
        """
    )


@pytest.mark.parametrize("access", [0, 1, 3], ids=["none", "read", "read and write"])
def test_mapped_memory_needs_a_grant_and_peer_access_is_none(run, access):
    run(
        """
        enter(1)
        call("cuCtxEnablePeerAccess", output_of("cuDevicePrimaryCtxRetain", 0), 0)
        address = mapped(create())
        if access:
            grant(address, 1, access)
            assert read(address) == 0
        assert write(address) == (0 if access == READ_WRITE else Error.ILLEGAL_ADDRESS)
        """,
        access=access,
    )


@pytest.mark.parametrize("enabled", [False, True])
def test_classic_memory_needs_peer_access(run, enabled):
    run(
        """
        enter(0)
        address = output_of("cuMemAlloc_v2", 8)
        enter(1)
        if enabled:
            call("cuCtxEnablePeerAccess", output_of("cuDevicePrimaryCtxRetain", 0), 0)
        assert write(address) == (0 if enabled else Error.ILLEGAL_ADDRESS)
        """,
        enabled=enabled,
    )


def test_only_whole_extents_map_and_only_into_free_reserved_addresses(run):
    run(
        """
        handle, address = create(2 * PAGE), reserve(3 * PAGE)
        assert result_of("cuMemMap", address, PAGE, 0, handle, 0) == Error.NOT_SUPPORTED
        assert result_of("cuMemMap", address + 2 * PAGE, 2 * PAGE, 0, handle, 0) == Error.INVALID_VALUE
        call("cuMemMap", address, 2 * PAGE, 0, handle, 0)
        assert result_of("cuMemMap", address + PAGE, 2 * PAGE, 0, handle, 0) == Error.INVALID_VALUE
        assert result_of("cuMemUnmap", address, PAGE) == Error.INVALID_VALUE
        assert result_of("cuMemAddressFree", address, 3 * PAGE) == Error.INVALID_VALUE
        """
    )


def test_each_device_runs_out_and_an_extent_counts_until_it_is_unmapped(run):
    run(
        """
        free, total = torch.cuda.mem_get_info(0)
        create(total - PAGE)
        address = mapped(last := create())
        call("cuMemRelease", last)
        assert (torch.cuda.mem_get_info(0)[0], torch.cuda.mem_get_info(1)[0]) == (0, total)
        assert result_of("cuMemCreate", byref(ctypes.c_uint64()), PAGE, kind(0), 0) == Error.OUT_OF_MEMORY
        call("cuMemUnmap", address, PAGE)
        assert torch.cuda.mem_get_info(0)[0] == PAGE
        """
    )


def test_virtual_memory_needs_no_context_and_the_rest_does(run):
    run(
        """
        address, output = mapped(create()), byref(ctypes.c_uint64())
        for request in [
            ("cuMemAlloc_v2", output, 8), ("cuMemGetInfo_v2", output, output),
            ("cuEventCreate", output, 0), ("cuStreamCreate", output, 0), ("cuStreamQuery", None),
            ("cuMemHostRegister_v2", output, 8, 0), ("cuMemsetD8Async", address, 0, 8, None),
        ]:
            assert result_of(*request) == Error.INVALID_CONTEXT, request
        assert torch.cuda.current_device() == 0 and contexts() == []
        enter(1)
        assert torch.cuda.current_device() == 1 and contexts() == [1]
        """
    )


def test_an_extent_outlives_its_exporter_and_opens_only_where_its_gpu_is_seen(spawn):
    exporter, importer, blind = spawn(), spawn(), spawn()
    for peer, visible in (exporter, "1"), (importer, "1,0"), (blind, "0"):
        peer.run(f"os.environ['CUDA_VISIBLE_DEVICES'] = '{visible}'\n{PREAMBLE}")
    uuid = "str(torch.cuda.get_device_properties(0).uuid)"
    assert exporter.get(uuid) == importer.get(uuid) != blind.get(uuid)
    exporter.run(
        """
        enter(0), write(mapped(handle := create()), 7)
        file = output_of("cuMemExportToShareableHandle", handle, DESCRIPTOR, 0, kind=c_int)
        """
    )
    path = exporter.get("f'/proc/{os.getpid()}/fd/{file}'")
    for peer in importer, blind:
        peer.run("file, output = os.open(path, os.O_RDWR), byref(ctypes.c_uint64())", path=path)
    exporter.kill()
    blind.run("assert result_of('cuMemImportFromShareableHandle', output, file, DESCRIPTOR) != 0")
    importer.run(
        """
        address = mapped(handle := output_of("cuMemImportFromShareableHandle", file, DESCRIPTOR))
        assert contexts() == []
        enter(0)
        assert read(address) == 7
        assert result_of("cuMemExportToShareableHandle", output, handle, DESCRIPTOR, 0) != 0
        """
    )


def test_a_copy_may_not_span_two_pinned_ranges(run):
    run(
        """
        enter(0)
        host, address = torch.zeros(8192, dtype=torch.uint8), mapped(create())
        assert not host.is_pinned()
        for half in host.split(4096):
            call("cuMemHostRegister_v2", half.data_ptr(), 4096, 0)
        assert torch.cuda.init() or host.is_pinned()
        assert result_of("cuMemHostRegister_v2", host.data_ptr(), 8, 0) == Error.ALREADY_REGISTERED
        call("cuMemcpyAsync", address, host.data_ptr(), 4096, None)
        assert result_of("cuMemcpyAsync", address, host.data_ptr(), 8192, None) == Error.INVALID_VALUE
        """
    )


def test_a_forked_child_has_no_cuda_and_the_host_cannot_read_a_device_address(run):
    run(
        """
        address = mapped(create())
        if (child := os.fork()) == 0:
            if result_of("cuInit", 0) == Error.NOT_INITIALIZED:
                __import__("resource").setrlimit(__import__("resource").RLIMIT_CORE, (0, 0))
                ctypes.string_at(address, 1)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV
        """
    )


HOOK = """
#include <dlfcn.h>
extern "C" {
unsigned long hooked_bytes;
int cudaMalloc(void** start, unsigned long size) {
  hooked_bytes += size;
  return reinterpret_cast<decltype(&cudaMalloc)>(dlsym(RTLD_NEXT, "cudaMalloc"))(start, size);
}
}
"""


def test_a_hook_in_front_sees_what_stock_pytorch_allocates(tmp_path):
    compiler, hook = shlex.split(_toolchain.compiler_command()), tmp_path / "hook.so"
    command = [*compiler, "-shared", "-fPIC", "-o", hook, "-x", "c++", "-", "-ldl"]
    subprocess.run(command, input=HOOK, text=True, check=True)
    run_python(
        """
        import ctypes, torch
        assert torch.arange(3).cuda().tolist() == [0, 1, 2]
        assert ctypes.c_ulong.in_dll(ctypes.CDLL(None), "hooked_bytes").value == 2**21
        """,
        LD_PRELOAD=f"{hook} {os.environ['LD_PRELOAD']}",
    )
