"""Real processes, forked from one that has already imported torch, so that each starts at once."""

import multiprocessing
import os
import pickle
import socket
import sys
import traceback
from contextlib import contextmanager

import torch

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["pytest", "torch._dynamo", "sklearn.datasets", "matplotlib.figure", "hushgrad.cli", "hushgrad.train"]
)
PATIENCE = 120


def _main(function, arguments, environment, pipe):
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        result = function(*arguments)
    except Exception as error:
        traceback.print_exc()
        result = error
    pipe.send_bytes(pickle.dumps(result))  # By value, since this process is about to end.
    sys.stdout.flush()


class Child:
    def __init__(self, function, *arguments, **environment):
        self._pipe, theirs = CONTEXT.Pipe(duplex=False)
        self.process = CONTEXT.Process(target=_main, args=(function, arguments, environment, theirs))
        self.process.start()
        theirs.close()

    def signal(self, number):
        if self.process.is_alive():
            os.kill(self.process.pid, number)

    def result(self):
        """What the function returned or raised, or else the exit status."""
        try:
            assert self._pipe.poll(PATIENCE), "the process hangs"
            return self._pipe.recv()
        except EOFError:
            self.process.join(PATIENCE)
            return self.process.exitcode
        finally:
            self.process.join(5)
            self.process.kill()


@contextmanager
def ranks(count, function, *arguments):
    """Children with the variables that torchrun sets."""
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    shared = dict(WORLD_SIZE=str(count), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    children = [Child(function, *arguments, RANK=str(i), LOCAL_RANK=str(i), **shared) for i in range(count)]
    try:
        yield children
    finally:
        for child in children:
            child.process.kill()


def on_ranks(count, function, *arguments):
    with ranks(count, function, *arguments) as children:
        return [child.result() for child in children]
