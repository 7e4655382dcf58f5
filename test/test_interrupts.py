"""Ctrl-C ends every wait for a stopped peer, and the call can be made again."""

import pytest
from peers import eventually, holds

import torch_ipcrc as ipcrc

PREAMBLE = """
import pickle, threading
from torch_ipcrc import _native
from torch_ipcrc._cli import _ps

def seconds_until_interrupted(call):
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    began = time.monotonic()
    try:
        call()
    except KeyboardInterrupt:
        return time.monotonic() - began
    raise AssertionError("the call returned before the interrupt")
"""
# Far below the limit of any of these waits.
SOON_S = 10


@pytest.mark.parametrize("registered", [False, True])
@pytest.mark.parametrize("call", ["ipcrc.receive(ticket, timeout=None)", "pickle.loads(stock)"])
def test_an_interrupted_open_spends_nothing(spawn, call, registered):
    owner, holder = spawn(), spawn()
    holder.run(PREAMBLE)
    if registered:
        holder.run("ipcrc.receive(k)", k=owner.get("ipcrc.share(filled(1, 'cpu', 512))"))
    owner.run("from multiprocessing.reduction import ForkingPickler; t = filled(7, 'cpu')")
    ticket, stock = owner.get("ipcrc.share(t), bytes(ForkingPickler.dumps(t))")
    owner.stop()
    source = f"seconds_until_interrupted(lambda: {call})"
    assert holder.get(source, ticket=ticket, stock=stock) < SOON_S
    owner.resume()
    assert owner.get("[(block.unopened, block.pids) for block in ipcrc.holders()]") == [(2, [])]
    assert holder.get(f"holds({call}, 7)")


@pytest.mark.parametrize(
    "call",
    [
        "ipcrc.ref_count(t)",
        "ticket.wait_released()",
        "unmet.revoke()",
        "_native.survey(b'', 60)",
        "_native.revoke_in(b'', name, 0, 1000, 60)",
    ],
)
def test_a_question_to_a_stopped_owner_is_interrupted(spawn, call):
    owner, stranger, holder = spawn(), spawn(), spawn()
    ticket, unmet = (peer.get("ipcrc.share(filled(7, 'cpu'))") for peer in (owner, stranger))
    holder.run(PREAMBLE + "t = ipcrc.receive(ticket)", ticket=ticket, unmet=unmet, pid=owner.pid)
    holder.run("[name] = [int(r['id'], 16) for r in _ps.processes() if r['pid'] == pid]")
    owner.stop(), stranger.stop()
    assert holder.get(f"seconds_until_interrupted(lambda: {call})") < SOON_S
    owner.resume(), stranger.resume()
    assert holder.get("ipcrc.ref_count(t)") == 1
    assert holds(ipcrc.receive(unmet), 7)


def test_a_handler_that_returns_may_share_and_the_wait_goes_on(spawn):
    owner, holder = spawn(), spawn()
    ticket = owner.get("ipcrc.share(filled(7, 'cpu'))")
    owner.stop()
    holder.run(
        """
        def handler(*_):
            assert holds(ipcrc.receive(ipcrc.share(filled(8, "cpu"))), 8)
            os.kill(pid, signal.SIGCONT)
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        """
        + "assert holds(ipcrc.receive(ticket), 7)",
        pid=owner.pid,
        ticket=ticket,
    )


def test_an_interrupted_withdrawal_still_reaches_the_holder(spawn):
    owner, holder = spawn(), spawn()
    owner.run(PREAMBLE)
    holder.run("ipcrc.receive(k)", k=owner.get("ipcrc.share(filled(7, 'cpu'))"))
    holder.stop()
    owner.run("seconds_until_interrupted(ipcrc.empty_cache)")
    holder.resume()
    eventually(lambda: holder.get("ipcrc.stats('cpu')['imported_bytes']") == 0)


@pytest.mark.parametrize("child", ["exits", "returns"])
def test_a_handler_may_fork_in_the_middle_of_an_open(spawn, child):
    owner, holder = spawn(), spawn()
    holder.run("kept = ipcrc.receive(k)", k=owner.get("ipcrc.share(a := filled(1, 'cpu', 512))"))
    # The first is mapped already, and the second needs the owner.
    ticket = owner.get("ipcrc.share([filled(7, 'cpu', 512), filled(8, 'cpu')])")
    owner.stop()
    holder.run(
        """
        parent = os.getpid()
        def handler(*_):
            global status
            if os.fork() != 0:
                status = os.waitstatus_to_exitcode(os.wait()[1])
                os.kill(pid, signal.SIGCONT)
            elif child == "exits":
                sys.exit()
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            small, large = ipcrc.receive(ticket, timeout=20)
        except SystemExit:
            os._exit(0)
        except RuntimeError as error:
            if os.getpid() == parent:
                raise
            os._exit("Make the call again in the child" not in str(error))
        """,
        pid=owner.pid,
        ticket=ticket,
        child=child,
    )
    assert holder.get("status, holds(small, 7), holds(large, 8)") == (0, True, True)
    assert owner.get("[block.pids for block in ipcrc.holders()]") == [[holder.pid]] * 3
