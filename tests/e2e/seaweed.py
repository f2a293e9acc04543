"""A real S3 server on loopback: SeaweedFS."""

import contextlib
import json
import socket
import subprocess
import urllib.request
from pathlib import Path

from .program import wait_until

KEY, SECRET = "gpusnap-test-key", "gpusnap-test-secret"
BUCKET = "models"
PARTS = ["master", "volume", "filer", "s3"]


def free_ports(count):
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class Seaweed:
    def __init__(self, program: str, folder: Path):
        self.folder = folder
        names = [f"{part}.{port}" for part in PARTS for port in ("port", "port.grpc")]
        self.ports = dict(zip(names, free_ports(len(names)), strict=True))
        user = {
            "name": "test",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin"],
        }
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        self.command = [
            *("setpriv", "--pdeathsig=KILL", program, "server", "-dir=.", "-s3"),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *("-s3.config=users.json", "-s3.port.iceberg=0", "-s3.iam=false"),
            *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
            *("-master.peers=none", "-master.volumeSizeLimitMB=1024", "-volume.max=32"),
            "-volume.minFreeSpace=64MiB",
        ]
        self.start()

    def start(self):
        """Each start has a new endpoint, so that no client of the last one finds it."""
        taken = set(self.ports.values())
        self.ports["s3.port"] = min(set(free_ports(len(taken) + 1)) - taken)
        self.endpoint = f"http://127.0.0.1:{self.ports['s3.port']}"
        # Just after a start, making a bucket's second volume would take 15 s.
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                [*self.command, *(f"-{name}={port}" for name, port in self.ports.items())],
                cwd=self.folder,
                env={
                    "HOME": str(self.folder),
                    "PATH": "/usr/bin:/bin",
                    "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1",
                },
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _get(self, part, path):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            url = f"http://127.0.0.1:{self.ports[f'{part}.port']}/{path}"
            request = urllib.request.Request(url, headers={"Accept": "application/json"})
            with opener.open(request, timeout=5) as reply:
                return reply.read()
        except OSError:
            return None

    def await_ready(self):
        wait_until(lambda: self._get("s3", "status") is not None, "the S3 server answers")
        wait_until(lambda: b'"Url"' in (self._get("master", "dir/status") or b""), "it has a disk")

    def sizes(self, folder):
        """Of the files in a folder of the bucket."""
        listing = json.loads(self._get("filer", f"buckets/{BUCKET}/{folder}/") or "{}")
        return [entry["FileSize"] for entry in listing.get("Entries") or []]

    def kill(self):
        self.process.kill()
        self.process.wait()
