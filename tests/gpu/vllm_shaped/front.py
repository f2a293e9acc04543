"""A server that uses the GPU as vLLM does. This process speaks HTTP, and a spawned worker has the
GPU: GET /NAME?KEY=VALUE calls that method of worker.py's. It must /capture before it can /generate.
"""

import argparse
import json
import multiprocessing
import traceback
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

REQUESTS = {"describe", "capture", "sweep", "generate", "discard", "sleep", "wake"}


def work(front, allocator, cache_share):
    from worker import Worker  # here, so that the front does not load PyTorch

    worker = Worker(allocator, cache_share)
    front.send("ready")
    while True:
        name, fields = front.recv()
        try:
            answer = HTTPStatus.OK, getattr(worker, name)(**fields) or {}
        except Exception:
            answer = HTTPStatus.INTERNAL_SERVER_ERROR, {"error": traceback.format_exc()}
        front.send(answer)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        status, reply = HTTPStatus.NOT_FOUND, {"error": f"try one of {sorted(REQUESTS)}"}
        if url.path[1:] in REQUESTS:
            self.server.worker.send((url.path[1:], dict(parse_qsl(url.query))))
            status, reply = self.server.worker.recv()
        body = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_request(self, code="-", size="-"):
        """Keeps stderr for errors."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allocator", help="the library that is built from allocator.c")
    parser.add_argument("--cache-share", type=float, default=0.9, help="of the GPU's memory")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    options = parser.parse_args()

    spawn = multiprocessing.get_context("spawn")
    worker, its_end = spawn.Pipe()
    arguments = its_end, options.allocator, options.cache_share
    spawn.Process(target=work, args=arguments, daemon=True).start()
    its_end.close()
    worker.recv()
    with HTTPServer(("127.0.0.1", options.port), Handler) as server:
        server.worker = worker
        print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
