"""A local HTTP server that plays publishers, a package index and a proxy."""

import hashlib
import io
import threading
import zipfile
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from ssdserve.models.catalogue.fetching import Download


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


class Publisher(ThreadingHTTPServer):
    """`faults[path]` spoils the next answers: "cut", "stall", "silent", "busy" or other bytes."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.faults, self.asked = {}, defaultdict(list), []
        self.stalled, self.over = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, name, data):
        self.files[f"/{name}"] = data
        return Download(f"{self.url}/{name}", sha256(data))

    def stop(self):
        self.over.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        site.asked.append(self.path)
        fault = site.faults[self.path].pop(0) if site.faults[self.path] else None
        data = fault if isinstance(fault, bytes) else site.files.get(self.path)
        if fault == "silent":
            site.over.wait()
            return
        if fault == "busy" or data is None:
            self.send_error(503 if fault else 404)
            return
        self.send_response(200)
        self.send_header("Content-Length", len(data))
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data[: len(data) // 2] if fault in ("cut", "stall") else data)
        if fault == "stall":
            site.stalled.set()
            site.over.wait()

    do_HEAD = do_CONNECT = do_GET

    def log_message(self, *_):
        pass
