"""Serves an application on a thread, so that the main one keeps the signals."""

import contextlib
import socket
import threading
import time
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI

from everstep.workers.contract.errors import EverstepError, InputError


def bind(host: str, port: int) -> socket.socket:
    """Takes the port without listening yet, so that one in use is found before anything is started."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InputError(f"--port {port} on {host} cannot be used: {error.strerror}. Choose another.") from None
    return listener


@contextlib.contextmanager
def serving(app: FastAPI, listener: socket.socket) -> Iterator[str]:
    """Gives the URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=5))
    thread = threading.Thread(target=server.run, args=[[listener]], name="rest", daemon=True)
    host, port = listener.getsockname()[:2]
    thread.start()
    try:
        while not server.started:
            if not thread.is_alive():
                raise EverstepError(f"The REST API could not listen on port {port}.")
            time.sleep(0.01)
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        server.should_exit = True
        thread.join()
