"""Stands in for `vllm serve MODEL --served-model-name NAME`. Each chat completion is MODEL and a
count from the GPU."""

import ctypes
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import holder

model, name = sys.argv[2], sys.argv[4]
turn = threading.Lock()
context = ctypes.c_void_p()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def reply(self, status, kind="text/plain", body=""):
        self.send_response_only(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self):
        if self.path != "/health":
            print("unexpected request for", self.path, file=sys.stderr, flush=True)
        self.reply(200)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if (self.path, request["model"]) != ("/v1/chat/completions", name):
            return self.reply(404)
        with turn:
            holder.call("cuCtxSetCurrent", context)
            message = {"role": "assistant", "content": f"{model} {holder.count()}"}
        choice = {"index": 0, "delta" if request.get("stream") else "message": message}
        text = json.dumps({"id": "1", "model": name, "choices": [choice]})
        if request.get("stream"):
            return self.reply(200, "text/event-stream", f"data: {text}\n\ndata: [DONE]\n\n")
        return self.reply(200, "application/json", text)


holder.start(64 << 20)
holder.call("cuCtxGetCurrent", ctypes.byref(context))
ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
