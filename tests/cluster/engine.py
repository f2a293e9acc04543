#!/usr/bin/python3 -S
"""Stands in for `vllm serve`. A server on port 8000 has a worker with the GPU, and the two talk
over the pod's own address. GET /TEXT gives the model's answer, and says what the server sees."""

import json
import multiprocessing
import os
import signal
import socket
import sys
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

sys.path.append("/opt/model")
import serve_driver_api

serve_driver_api.ROWS = 2048
START = uuid.uuid4().hex  # which every copy shares


def work(address):
    model = serve_driver_api.Model()
    with socket.create_connection(address).makefile("rwb", buffering=0) as server:
        for prompt in server:
            server.write(f"{model.generate(prompt.strip(), 16)['digest']}\n".encode())


def describe(prompt):
    worker.write(f"{prompt}\n".encode())
    print("asked", prompt, flush=True)
    with answered.get_lock():
        answered.value += 1
    params = [Path("/proc/driver/nvidia/params"), Path("/proc/devices")]
    return {
        "digest": worker.readline().decode().strip(),
        "start": START,
        "answered": answered.value,
        "host": socket.gethostname(),
        "params": next(path for path in params if path.exists()).read_text(),
        "gpus": [path.name for path in Path("/proc/driver/nvidia/gpus").glob("*")],
    }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps({} if self.path == "/health" else describe(self.path[1:]))
        self.wfile.write(f"HTTP/1.0 200 OK\r\n\r\n{body}".encode())


print("loading", flush=True)
answered = multiprocessing.Value("i")
listener = socket.create_server((socket.gethostbyname(socket.gethostname()), 0))
if os.fork() == 0:
    work(listener.getsockname())
    os._exit(0)
worker = listener.accept()[0].makefile("rwb", buffering=0)
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
HTTPServer(("0.0.0.0", 8000), Handler).serve_forever()
