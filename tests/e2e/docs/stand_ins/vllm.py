"""Stands in for `vllm serve`. It takes 4 MiB of the GPU for each billion parameters in the model's
name, and answers with a word that it keeps there."""

import argparse
import ctypes
import json
import re
from http.server import BaseHTTPRequestHandler, HTTPServer

import holder

WORD = b" world"

parser = argparse.ArgumentParser()
parser.add_argument("verb", choices=["serve"])
parser.add_argument("model")
parser.add_argument("--served-model-name")
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--port", type=int, default=8000)
options = parser.parse_args()


class Handler(BaseHTTPRequestHandler):
    def reply(self, path, body):
        self.send_response_only(200 if self.path == path else 404)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.reply("/health", b"")

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        word = ctypes.create_string_buffer(len(WORD))
        holder.call("cuMemcpyDtoH_v2", word, holder.address, ctypes.c_size_t(len(WORD)))
        reply = {"model": options.model, "choices": [{"text": word.raw.decode()}]}
        self.reply("/v1/completions", json.dumps(reply, separators=",:").encode() + b"\n")


holder.start(int(re.search(r"(\d+)B", options.model)[1]) << 22)
holder.call("cuMemcpyHtoD_v2", holder.address, WORD, ctypes.c_size_t(len(WORD)))
HTTPServer((options.host, options.port), Handler).serve_forever()
