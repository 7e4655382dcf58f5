"""Members of a publication that read, write, sleep, wake and attach at random, while they are stopped
and killed at random. For a long run:

    PYTHONPATH=. python test/chaos_publications.py --kills 1000 --device cpu

A version's number is in every element. Now and then comes a night, in which all sleep, and the
memory must leave the device.
"""

import argparse
import collections
import contextlib
import os
import random
import resource
import signal
import time
import uuid

import torch
from peers import PATIENCE_S, busy, context, eventually, filled, finish, holds

import torch_ipcrc as ipcrc
from torch_ipcrc._sharing._publication import open_by_name

SEATS = 6
SIZES = 512, 40_000, 2**20, 3 * 2**20
DAY, NIGHT, END = range(3)
COUNTS = "reads", "writes", "sleeps", "attaches", "publishes", "incomplete"


class Board:
    """Plain shared numbers, each with one writer: a lock could die with its process."""

    def __init__(self):
        self.phase = context.RawValue("i", DAY)
        # Rises with each phase. A seat's member repeats it once it has done its part.
        self.turn = context.RawValue("i", 0)
        self.reached = context.RawArray("i", SEATS)
        self.working = context.RawArray("b", SEATS)
        self.counts = {name: context.RawArray("q", SEATS) for name in COUNTS}


class Member:
    def __init__(self, seat, seed, name, device, board):
        self.seat, self.name, self.device, self.board = seat, name, device, board
        self.random = random.Random(seed)
        self.policy, self.last_version = None, 0
        with ipcrc.region("weights"):
            self.private = filled(seat, device, 4096)
            self.open()

    def count(self, name):
        self.board.counts[name][self.seat] += 1

    def publish(self, replace):
        tensors = [filled(0, self.device, size) for size in SIZES]
        self.policy, self.last_version = ipcrc.publish(self.name, tensors, replace), 0
        self.count("publishes")

    def open(self):
        while True:
            with contextlib.suppress(TimeoutError):
                self.policy, self.last_version = ipcrc.attach(self.name, timeout=0), 0
                return self.count("attaches")
            assert self.policy is None or self.policy._native.is_replaced(), "the name was lost"
            with contextlib.suppress(FileExistsError):
                return self.publish(replace=False)

    def write(self):
        with self.policy.writing(PATIENCE_S) as version:
            for tensor in self.policy.tensors:
                tensor.fill_(version + 1)
                time.sleep(self.random.choice([0, 0, 0.001]))
                # So that turns end, and kills come, with kernels still queued.
                if tensor.is_cuda and self.random.random() < 0.2:
                    busy(0.005)
        self.count("writes")

    def read(self):
        try:
            with self.policy.reading(PATIENCE_S) as version:
                wrong = not all(holds(tensor, version) for tensor in self.policy.tensors)
        except ipcrc.IncompleteUpdateError as error:
            assert "in a sleep" not in str(error), error
            return self.count("incomplete")
        assert not wrong, f"version {version} has a wrong byte"
        assert version >= self.last_version, "the version went back"
        self.last_version = version
        self.count("reads")

    @contextlib.contextmanager
    def asleep(self):
        ipcrc.sleep("weights", device=self.device)
        yield
        ipcrc.wake("weights", device=self.device)
        assert holds(self.private, self.seat), "a private tensor has a wrong byte"
        self.count("sleeps")

    def is_saved(self):
        with contextlib.suppress(ValueError):
            return all(ipcrc.backup_of(tensor) is not None for tensor in self.policy.tensors)
        return False

    def step(self):
        choice = self.random.random()
        if choice < 0.002:
            with ipcrc.region("weights"):
                self.publish(replace=True)
        elif choice < 0.05:
            with ipcrc.region("weights"):
                self.open()
        elif choice < 0.2:
            with self.asleep():
                time.sleep(self.random.uniform(0, 0.01))
        else:
            self.write() if choice < 0.45 else self.read()

    def run(self):
        board = self.board
        board.working[self.seat] = True
        while (phase := board.phase.value) != END:
            if phase == DAY:
                self.step()
                continue
            with self.asleep():
                while board.phase.value == NIGHT:
                    turn = board.turn.value
                    board.reached[self.seat] = turn if self.is_saved() else 0
                    time.sleep(0.005)
        self.policy.close()
        self.private = None
        finish(self.device)
        eventually(self.has_nothing)
        assert len(os.listdir("/proc/self/fd")) < 200, "descriptors have leaked"
        board.reached[self.seat] = board.turn.value
        time.sleep(PATIENCE_S)

    def has_nothing(self):
        ipcrc.empty_cache(), ipcrc.drop_backups()
        stats = ipcrc.stats(self.device)
        return not any(stats[f"{x}_bytes"] for x in ("reserved", "imported", "sleeping", "backup"))


def keep(seat, name, board):
    """As the command does. It is no Member, so it is never in the way of a night."""
    kept = None
    while board.phase.value != END:
        if kept is None or kept.is_replaced():
            with contextlib.suppress(TimeoutError):
                kept, _ = open_by_name(name, 0, only_to_keep=True)
        board.working[seat], board.reached[seat] = True, board.turn.value
        time.sleep(0.005)
    del kept
    while True:
        board.reached[seat] = board.turn.value
        time.sleep(0.005)


def work(seat, seed, name, device, board):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    keep(seat, name, board) if seat == 0 else Member(seat, seed, name, device, board).run()


class Supervisor:
    def __init__(self, seed, device):
        self.name, self.device, self.board = f"chaos {uuid.uuid4()}", device, Board()
        self.random, self.tally = random.Random(seed), collections.Counter()
        self.seats = [self.start(seat) for seat in range(SEATS)]

    def start(self, seat):
        self.board.working[seat] = self.board.reached[seat] = 0
        arguments = seat, self.random.random(), self.name, self.device, self.board
        process = context.Process(target=work, args=arguments, daemon=True)
        process.start()
        return process

    def wait_for(self, condition):
        def ready():
            assert all(process.is_alive() for process in self.seats), "a member failed"
            return condition()

        eventually(ready, PATIENCE_S)

    def disturb(self, kill):
        self.wait_for(lambda: sum(self.board.working) >= SEATS // 2)
        time.sleep(self.random.uniform(0, 0.02))
        # One that is starting may be in the middle of an attach.
        starting_too = self.random.random() < 0.1
        seat = self.random.choice(
            [s for s in range(SEATS) if self.board.working[s] or starting_too]
        )
        if not kill or self.random.random() < 0.3:
            os.kill(self.seats[seat].pid, signal.SIGSTOP)
            time.sleep(self.random.uniform(0, 0.03))
            self.tally["stops"] += 1
        if not kill:
            return os.kill(self.seats[seat].pid, signal.SIGCONT)
        self.seats[seat].kill()
        self.seats[seat].join()
        self.tally["kills"] += 1
        self.seats[seat] = self.start(seat)

    def enter(self, phase, disturbed):
        self.board.turn.value += 1
        self.board.phase.value = phase
        if disturbed:
            self.disturb(kill=True)
        self.wait_for(lambda: set(self.board.reached) == {self.board.turn.value})

    def run(self, kills):
        while self.tally["kills"] < kills:
            self.board.phase.value = DAY
            for _ in range(3):
                self.disturb(kill=False)
                self.disturb(kill=True)
            self.enter(NIGHT, disturbed=True)
            self.tally["nights"] += 1
        self.enter(END, disturbed=False)
        self.wait_for(lambda: self.name not in [one.name for one in ipcrc.publications()])
        self.tally.update({name: sum(counts) for name, counts in self.board.counts.items()})
        return self.tally

    def close(self):
        for process in self.seats:
            process.kill()
            process.join()


def run(kills, device, seed=0):
    """Raises on a wrong byte, a leak or a hang. Returns what was done."""
    with contextlib.closing(Supervisor(seed, device)) as supervisor:
        return supervisor.run(kills)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=0)
    print(dict(run(**vars(parser.parse_args()))))
