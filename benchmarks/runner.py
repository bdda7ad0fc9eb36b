"""The program of an implementation's process: it calls what the harness asks for."""

import pickle
import sys
import traceback
from multiprocessing.connection import Client


def serve(address: str) -> None:
    # Between requests this blocks on a socket, so an idle implementation uses no CPU.
    with Client(address) as harness:
        while True:
            try:
                request = harness.recv_bytes()
            except EOFError:
                return
            try:
                function, arguments = pickle.loads(request)
                harness.send((True, function(*arguments)))
            except Exception:
                harness.send((False, traceback.format_exc()))


if __name__ == "__main__":
    serve(sys.argv[1])
