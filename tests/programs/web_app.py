"""An ASGI application. Each worker counts on the GPU, unless the path lists its name."""

import asyncio
import json
import uuid

import holder

holder.start()
NAME = uuid.uuid4().hex


async def app(scope, receive, send):
    if scope["type"] != "http":
        return
    await asyncio.sleep(0.001)
    reply = {
        "name": NAME,
        "loop": type(asyncio.get_running_loop()).__module__,
        "number": None if NAME in scope["path"] else holder.count(),
    }
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": json.dumps(reply).encode()})
