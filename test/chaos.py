"""Processes that send, forward and drop at random, while they are stopped and killed at random.

Every block is filled with a number of its own, and whoever has it checks that, without waiting for
the GPU. The seed fixes each process's choices, though not how they interleave. For a long run:

    PYTHONPATH=. python test/chaos.py --operations 1000000 --device cpu
"""

import argparse
import collections
import contextlib
import os
import pickle
import random
import signal
import socket
import time
from multiprocessing.reduction import ForkingPickler

import torch
from peers import PATIENCE_S, context, eventually, finish

import torch_ipcrc as ipcrc

SEATS = 8
MOST_HELD = 24
# Each process that ever starts is numbered: that is its life. A block's number has its owner's life
# in the high bits, and a count in the low ones.
COUNT_BITS = 32
MOST_LIVES = 4096
CHECKS_IN_A_BATCH = 256
# The phases that the supervisor takes every worker through, in this order.
RUN, STOP_SENDING, DROP_ALL, SETTLE = range(4)


class Progress:
    """Plain shared numbers, each with one writer: a lock could die with its process."""

    def __init__(self):
        self.phase = context.RawValue("i", RUN)
        self.operations = context.RawArray("q", MOST_LIVES)
        self.reached = context.RawArray("i", MOST_LIVES)
        self.killed = context.RawArray("b", MOST_LIVES)
        # Blocks up to this count were written for certain.
        self.written = context.RawArray("q", MOST_LIVES)


class Worker:
    def __init__(self, life, seed, device, progress, inbox, outboxes):
        self.life, self.device, self.progress = life, device, progress
        self.inbox, self.outboxes = inbox, outboxes
        self.random = random.Random(f"{seed} {life}")
        self.held, self.spent = [], collections.deque(maxlen=16)
        self.made, self.tally = 0, collections.Counter()
        self.verdicts, self.checked = [], []
        self.streams = [torch.cuda.Stream() for _ in range(2)] if device == "cuda" else []

    def make(self):
        self.made += 1
        number = self.life << COUNT_BITS | self.made
        size = self.random.choice([1, 64, 64, 500, 500, 8000, 8000, 8000, 300_000])
        # On a GPU, ipcrc.empty() would never span extents.
        empty = torch.empty if self.device == "cuda" else ipcrc.empty
        tensor = empty(size, dtype=torch.int64, device=self.device).fill_(number)
        self.held.append((tensor, number))

    def send(self):
        tensor, number = self.random.choice(self.held)
        by_ticket = self.random.random() < 0.5
        data = bytes(ipcrc.share(tensor) if by_ticket else ForkingPickler.dumps(tensor))
        self.tally["forwards" if number >> COUNT_BITS != self.life else "sends"] += 1
        try:
            self.random.choice(self.outboxes).send(
                pickle.dumps((by_ticket, data, number)), socket.MSG_DONTWAIT
            )
        except BlockingIOError:
            if by_ticket:
                ipcrc.Ticket(data).revoke()
            else:
                self.open(by_ticket, data, number, has_read=True)

    def receive(self):
        try:
            message = pickle.loads(self.inbox.recv(4096, socket.MSG_DONTWAIT))
        except BlockingIOError:
            return False
        self.open(*message, has_read=True)
        self.spent.append(message)
        return True

    def open_spent(self):
        self.open(*self.random.choice(self.spent), has_read=False)

    def open(self, by_ticket, data, number, has_read):
        try:
            tensor = ipcrc.receive(data) if by_ticket else pickle.loads(data)
        except ipcrc.StaleMessageError:
            assert not has_read, "a block was freed under an unopened message"
            self.tally["stale"] += 1
        except ipcrc.PeerGoneError:
            assert self.progress.killed[number >> COUNT_BITS], "a living owner was taken for dead"
            self.tally["owner gone"] += 1
        else:
            self.tally["opens"] += 1
            self.check(tensor, number)
            self.held.append((tensor, number))

    def drop(self):
        tensor, number = self.held.pop(self.random.randrange(len(self.held)))
        if self.streams and self.random.random() < 0.3:
            stream = self.random.choice(self.streams)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self.check(tensor, number)
            tensor.record_stream(stream)
        else:
            self.check(tensor, number)

    def check(self, tensor, number):
        self.verdicts.append((tensor != number).any())
        self.checked.append(number)

    def judge(self):
        finish(self.device)
        self.progress.written[self.life] = self.made
        wrongs = torch.stack(self.verdicts).tolist() if self.verdicts else []
        for wrong, number in zip(wrongs, self.checked, strict=True):
            life, count = divmod(number, 1 << COUNT_BITS)
            # A GPU owner that is killed may never have run the kernel that fills a block.
            unwritten = (
                self.streams and self.progress.killed[life] and count > self.progress.written[life]
            )
            assert unwritten or not wrong, f"block {number:#x} has a wrong byte"
            self.tally["unwritten"] += wrong
        self.verdicts, self.checked = [], []

    def step(self):
        choice = self.random.random()
        if len(self.held) >= MOST_HELD or (self.held and choice < 0.27):
            self.drop()
        elif not self.held or choice < 0.35:
            self.make()
        elif choice < 0.6:
            self.send()
        elif choice < 0.62 and self.spent:
            self.open_spent()
        elif choice > 0.9997:
            ipcrc.empty_cache()
        elif not self.receive():
            return
        self.progress.operations[self.life] += 1
        if len(self.checked) >= CHECKS_IN_A_BATCH:
            self.judge()

    def await_phase_after(self, phase):
        self.progress.reached[self.life] = phase
        eventually(lambda: self.progress.phase.value > phase, PATIENCE_S)

    def run(self, results):
        while self.progress.phase.value == RUN:
            self.step()
        self.await_phase_after(STOP_SENDING)
        while self.receive():
            pass
        while self.held:
            self.drop()
        self.judge()
        self.await_phase_after(DROP_ALL)
        # The only messages that can be left are those that a killed process had not yet passed on.
        eventually(lambda: all(block.unopened and not block.pids for block in ipcrc.holders()))
        self.tally["lost messages"] = sum(block.unopened for block in ipcrc.holders())
        ipcrc.revoke_unopened()
        eventually(self.has_nothing)
        results.send(self.tally)
        self.await_phase_after(SETTLE)

    def has_nothing(self):
        ipcrc.empty_cache()
        stats = ipcrc.stats(self.device)
        return stats["reserved_bytes"] == stats["imported_bytes"] == 0


def work(results, *arguments):
    Worker(*arguments).run(results)


class Supervisor:
    def __init__(self, seed, device):
        self.seed, self.device, self.progress = seed, device, Progress()
        self.random = random.Random(seed)
        # Datagrams, which no kill can leave half written. A seat's inbox outlives its process.
        pairs = [socket.socketpair(type=socket.SOCK_DGRAM) for _ in range(SEATS)]
        self.inboxes, self.outboxes = zip(*pairs, strict=True)
        self.lives, self.tally = 0, collections.Counter()
        self.seats = [self.start(seat) for seat in range(SEATS)]

    def start(self, seat):
        self.lives += 1
        ours, theirs = context.Pipe()
        sockets = self.inboxes[seat], self.outboxes
        arguments = theirs, self.lives, self.seed, self.device, self.progress, *sockets
        process = context.Process(target=work, args=arguments, daemon=True)
        process.start()
        return self.lives, process, ours

    def wait_for(self, condition):
        def ready():
            assert all(process.is_alive() for _, process, _ in self.seats), "a worker failed"
            return condition()

        eventually(ready, PATIENCE_S)

    def disturb(self, kill):
        # Killing a process that has done nothing yet would test nothing.
        working = [seat for seat in range(SEATS) if self.progress.operations[self.seats[seat][0]]]
        if not working:
            return
        seat = self.random.choice(working)
        life, process, _ = self.seats[seat]
        if not kill or self.random.random() < 0.3:
            os.kill(process.pid, signal.SIGSTOP)
            time.sleep(self.random.uniform(0, 0.03))
            self.tally["stops"] += 1
        if not kill:
            return os.kill(process.pid, signal.SIGCONT)
        self.progress.killed[life] = True
        process.kill()
        process.join()
        self.tally["kills"] += 1
        self.seats[seat] = self.start(seat)

    def run(self, operations, kills):
        self.wait_for(lambda: all(self.progress.operations[life] for life, *_ in self.seats))
        first = sum(self.progress.operations)
        for turn in range(1, 3 * kills + 1):
            # Counted from the last kill, so that even slow restarts leave work between the kills.
            due = max(first + operations * turn / (3 * kills), sum(self.progress.operations) + 50)
            self.wait_for(lambda due=due: sum(self.progress.operations) >= due)
            self.disturb(kill=turn % 3 == 0)
        for phase in STOP_SENDING, DROP_ALL, SETTLE:
            self.progress.phase.value = phase
            self.wait_for(lambda p=phase: all(self.progress.reached[s[0]] == p for s in self.seats))
        for _, _, results in self.seats:
            self.tally.update(results.recv())
        self.tally["operations"] = sum(self.progress.operations)
        # A process has one message in hand at a time.
        assert self.tally["lost messages"] <= self.tally["kills"]
        return self.tally

    def close(self):
        for _, process, _ in self.seats:
            process.kill()
            process.join()
        for end in *self.inboxes, *self.outboxes:
            end.close()


def run(operations, kills, device, seed=0):
    """Raises on a wrong byte, a leak or a hang. Returns what the survivors did."""
    with contextlib.closing(Supervisor(seed, device)) as supervisor:
        return supervisor.run(operations, kills)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=100_000)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=0)
    print(dict(run(**vars(parser.parse_args()))))
