"""The stand-in CUDA refuses what a driver refuses: streams, captures and workspaces."""

import pytest

pytestmark = pytest.mark.standin

PREAMBLE = """
import concurrent.futures, ctypes, threading
from ctypes import byref, c_int, c_uint64
from libcuda import Error, call, output_of, result_of

# Without this, torch 2.15 and later keep no workspace between operations.
os.environ["TORCH_CUBLAS_WORKSPACE_CACHE"] = "1"
GLOBAL, THREAD_LOCAL, RELAXED = range(3)
tensor, stream, side = filled(1, "cuda", 512), torch.cuda.Stream(), torch.cuda.Stream()
context = output_of("cuCtxGetCurrent")
threads = concurrent.futures.ThreadPoolExecutor(initializer=call, initargs=("cuCtxSetCurrent", context))

def is_blocked(future):
    return bool(concurrent.futures.wait([future], 0.1).not_done)

def zero(stream):
    return result_of("cuMemsetD8Async", tensor.data_ptr(), 0, tensor.nbytes, stream)

def begin(stream, mode=GLOBAL):
    call("cuStreamBeginCapture_v2", stream, mode)

def end(stream):
    '''The error, and the graph.'''
    return result_of("cuStreamEndCapture", stream, byref(graph := c_uint64())), graph.value

def capture_id(stream):
    call("cuStreamGetCaptureInfo_v2", stream, byref(c_int()), byref(id := c_uint64()), None, None, None)
    return id.value

def allocate():
    return result_of("cuMemAlloc_v2", byref(c_uint64()), 8)
"""


def test_a_held_stream_holds_up_only_those_that_wait_for_it(run):
    run(
        """
        blocking = output_of("cuStreamCreate", 0)
        with held(), torch.cuda.stream(stream):
            side.wait_stream(torch.cuda.default_stream())
            zero(side), zero(blocking)
            assert holds(tensor, 1) and not side.query()
            assert result_of("cuStreamQuery", blocking) == Error.NOT_READY
        side.synchronize()
        assert holds(tensor, 0)
        """
    )


def test_a_full_queue_blocks_its_caller_and_events_take_no_room(run):
    run(
        """
        with held(stream):
            for _ in range(1000):
                zero(stream), stream.record_event(), stream.record_event()
            more = threads.submit(lambda: {zero(stream) for _ in range(100)})
            assert is_blocked(more)
        assert more.result() == {0}
        """
    )


def test_freeing_and_unpinning_wait_for_running_work_and_unpinning_stops_launches(run):
    run(
        """
        classic, host = output_of("cuMemAlloc_v2", 8), torch.zeros(8)
        call("cuMemHostRegister_v2", host.data_ptr(), host.nbytes, 0)
        with held(stream):
            assert is_blocked(free := threads.submit(result_of, "cuMemFree_v2", classic))
            assert zero(side) == 0
            assert is_blocked(unpin := threads.submit(result_of, "cuMemHostUnregister", host.data_ptr()))
            eventually(lambda: is_blocked(threads.submit(zero, side)))
        assert free.result() == unpin.result() == 0
        """
    )


def test_a_capture_follows_events_to_other_streams_and_runs_only_when_replayed(run):
    run(
        """
        begin(stream), zero(stream), side.wait_stream(stream), zero(side)
        first = capture_id(stream)
        assert capture_id(side) == first != 0
        assert end(stream)[0] == Error.CAPTURE_UNJOINED

        begin(stream), side.wait_stream(stream), zero(side), stream.wait_stream(side)
        assert capture_id(stream) not in (0, first)
        error, graph = end(stream)
        call("cuGraphGetNodes", graph, None, byref(nodes := c_uint64()))
        assert (error, nodes.value, capture_id(side)) == (0, 1, 0) and holds(tensor, 1)
        call("cuGraphLaunch", output_of("cuGraphInstantiateWithFlags", graph, 0), None)
        assert holds(tensor, 0)
        """
    )


def test_what_breaks_a_capture_breaks_it_in_every_mode(run):
    run(
        """
        blocking = output_of("cuStreamCreate", 0)
        outside, inside = side.record_event(), output_of("cuEventCreate", 0)
        for mode in GLOBAL, THREAD_LOCAL, RELAXED:
            for breaker in [
                lambda: result_of("cuStreamQuery", blocking),
                lambda: result_of("cuStreamSynchronize", blocking),
                lambda: threads.submit(result_of, "cuCtxSynchronize").result(),
                lambda: call("cuEventRecord", inside, blocking) or result_of("cuEventQuery", inside),
                lambda: result_of("cuStreamWaitEvent", blocking, outside.cuda_event, 0),
                lambda: zero(None),
            ]:
                begin(blocking, mode)
                assert breaker() != 0
                assert zero(blocking) == end(blocking)[0] == Error.CAPTURE_INVALIDATED
        """
    )


def test_the_modes_say_whose_unsafe_calls_break_a_capture(run):
    run(
        """
        def allocate_relaxed():
            call("cuThreadExchangeStreamCaptureMode", byref(mode := c_int(RELAXED)))
            result = allocate()
            call("cuThreadExchangeStreamCaptureMode", byref(mode))
            return result
        def survives(mode, unsafe):
            begin(stream, mode)
            result, (error, _) = unsafe(), end(stream)
            assert (result, error) in [(0, 0), (Error.CAPTURE_UNSUPPORTED, Error.CAPTURE_INVALIDATED)]
            return error == 0
        callers = allocate, lambda: threads.submit(allocate).result(), allocate_relaxed
        assert [survives(GLOBAL, caller) for caller in callers] == [False, False, True]
        assert [survives(THREAD_LOCAL, caller) for caller in callers] == [False, True, True]
        assert [survives(RELAXED, caller) for caller in callers] == [True, True, True]
        """
    )


def test_a_user_object_lives_as_long_as_its_graph_executables_and_launches(run):
    run(
        """
        ended = threading.Event()
        destructor = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: ended.set())
        begin(stream), zero(stream)
        graph = end(stream)[1]
        call("cuGraphRetainUserObject", graph, output_of("cuUserObjectCreate", None, destructor, 1, 1), 1, 1)
        executable = output_of("cuGraphInstantiateWithFlags", graph, 0)
        call("cuGraphDestroy", graph)
        with held(stream):
            call("cuGraphLaunch", executable, stream), call("cuGraphExecDestroy", executable)
            assert not ended.wait(0.1)
        assert ended.wait(20)
        """
    )


@pytest.mark.parametrize("product", ["a @ a", "torch.mm(a, a, out=out)", "torch.addmm(a[0], a, a)"])
def test_a_product_writes_over_its_workspace(run, product):
    run(
        """
        a, out = torch.ones(64, 64, device="cuda"), torch.ones(64, 64, device="cuda")
        eval(product)
        workspaces = [
            block["address"]
            for segment in torch.cuda.memory_snapshot()
            for block in segment["blocks"]
            if block["size"] in [w.nbytes for w in ipcrc.cublas.workspaces()]
        ]
        def first_words():
            return [output_of("cuMemcpy", address, 8) for address in workspaces]
        for address in workspaces:
            call("cuMemsetD8Async", address, 0, 8, None)
        assert not any(first_words())
        eval(product)
        assert any(first_words())
        """,
        product=product,
    )


def test_a_replayed_product_faults_on_a_workspace_that_is_gone(run):
    run(
        """
        blas, handle, workspace = ctypes.CDLL(None), ctypes.c_void_p(), output_of("cuMemAlloc_v2", MIB)
        blas.cublasCreate_v2(byref(handle))
        blas.cublasSetStream_v2(handle, c_uint64(stream.cuda_stream))
        blas.cublasSetWorkspace_v2(handle, c_uint64(workspace), c_uint64(MIB))
        begin(stream), blas.cublasSgemm_v2(handle)
        executable = output_of("cuGraphInstantiateWithFlags", end(stream)[1], 0)
        call("cuGraphLaunch", executable, stream), call("cuMemFree_v2", workspace)
        call("cuGraphLaunch", executable, stream)
        assert result_of("cuCtxSynchronize") == Error.ILLEGAL_ADDRESS
        """
    )
