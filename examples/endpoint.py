"""The HTTP side of the example servers: GET /generate?prompt=TEXT&tokens=N, answered in JSON."""

import json
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

LENGTH_MAX = 4096

Reply = dict[str, object]


def parse_query(query: str) -> tuple[bytes, int]:
    fields = parse_qs(query)
    prompt = fields.get("prompt", [""])[0].encode()
    tokens = fields.get("tokens", ["16"])[0]
    if not 1 <= len(prompt) <= LENGTH_MAX:
        raise ValueError(f"prompt must have 1 to {LENGTH_MAX} bytes")
    if not tokens.isdecimal() or not 1 <= int(tokens) <= LENGTH_MAX:
        raise ValueError(f"tokens must be a number from 1 to {LENGTH_MAX}")
    return prompt, int(tokens)


def serve(generate: Callable[[bytes, int], Reply], port: int) -> None:
    """Prints the address, then answers requests one at a time until interrupted."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            url = urlsplit(self.path)
            if url.path == "/health":
                self.answer(HTTPStatus.OK, {"ok": True})
                return
            if url.path != "/generate":
                self.answer(HTTPStatus.NOT_FOUND, {"error": "try /generate?prompt=hello"})
                return
            try:
                prompt, tokens = parse_query(url.query)
            except ValueError as error:
                self.answer(HTTPStatus.BAD_REQUEST, {"error": str(error)})
                return
            self.answer(HTTPStatus.OK, generate(prompt, tokens))

        def answer(self, status: HTTPStatus, reply: Reply) -> None:
            body = json.dumps(reply).encode() + b"\n"
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
            """Keeps stderr for errors."""

    with HTTPServer(("127.0.0.1", port), Handler) as server, suppress(KeyboardInterrupt):
        print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
