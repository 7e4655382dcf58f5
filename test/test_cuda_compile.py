"""torch.compile(mode="reduce-overhead"), with the slow assertions of cudagraph trees switched on."""

import textwrap

import pytest
from peers import run_python

pytestmark = pytest.mark.gpu

PREAMBLE = """
import copy, pickle
from multiprocessing.reduction import ForkingPickler
from peers import *
from torch._inductor import config, cudagraph_trees

config.triton.slow_path_cudagraph_asserts = True
config.triton.cudagraph_trees_history_recording = True
config.compile_threads = 1

class Branching(torch.nn.Module):
    '''Which graph follows the first depends on the data, so the tree must restore checkpoints.'''
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)
    def forward(self, x, left):
        x = self.first(x).tanh()
        torch._dynamo.graph_break()
        return self.second(x) if left else x.sin() * 2

def restores():
    return cudagraph_trees.get_manager(0, False).debug_checkpointing_counter

eager = Branching().cuda()
model = copy.deepcopy(eager)
compiled = torch.compile(model, mode="reduce-overhead", dynamic=False)
"""


def run(source):
    run_python(PREAMBLE + textwrap.dedent(source))


def test_inference_with_graph_breaks_and_several_shapes():
    run(
        """
        with torch.no_grad():
            for step in range(24):
                x, left = torch.randn(8 + 8 * (step % 2), 64, device="cuda"), step % 12 < 8
                torch.testing.assert_close(compiled(x, left), eager(x, left), atol=1e-4, rtol=1e-4)
        assert restores() > 0
        torch.compiler.reset()
        del compiled
        __import__("gc").collect()
        torch.cuda.empty_cache()
        assert all(s["segment_pool_id"] == (0, 0) for s in torch.cuda.memory_snapshot())
        """
    )


def test_training_with_graph_breaks_and_several_shapes():
    run(
        """
        optimizers = [torch.optim.SGD(one.parameters(), 0.05) for one in (eager, model)]
        for step in range(24):
            x, left = torch.randn(8 + 8 * (step % 2), 64, device="cuda"), step % 12 < 8
            losses = []
            torch.compiler.cudagraph_mark_step_begin()
            for forward, optimizer in zip((eager, compiled), optimizers):
                optimizer.zero_grad()
                loss = (forward(x, left) - x).square().mean()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            assert abs(losses[0] - losses[1]) < 1e-3, (step, losses)
        assert restores() > 0
        """
    )


def test_an_output_is_copied_when_sent_in_warm_up_recording_and_replay():
    run(
        """
        double = torch.compile(lambda x: x * 2, mode="reduce-overhead")
        sent = []
        for step in range(5):
            out = double(torch.full((1024,), step, device="cuda"))
            sent.append((ipcrc.share(out[1:]), ForkingPickler.dumps(out)))
        assert cudagraph_trees.get_manager(0, False).roots
        for step, (ticket, message) in enumerate(sent):
            assert holds(ipcrc.receive(ticket), 2 * step) and holds(pickle.loads(message), 2 * step)

        send = torch.compile(lambda x: torch.ops.ipcrc.share(x * 3), mode="reduce-overhead")
        tickets = [bytes(send(torch.full((8,), step, device="cuda")).tolist()) for step in range(5)]
        assert [ipcrc.receive(ticket)[0].item() for ticket in tickets] == [0, 3, 6, 9, 12]
        """
    )
