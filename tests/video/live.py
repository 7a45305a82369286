"""Cameras on loopback: MediaMTX for RTSP, Motion JPEG over HTTP, and a web server."""

import base64
import json
import shutil
import socket
import ssl
import subprocess
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, cycle, takewhile

import av
import pytest

from tests.video import clips

USER, PASSWORD = "admin", "hunter2"
RATE = 20


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for_port(port, process):
    while True:
        assert process.poll() is None
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.02)


def until(items, wanted):
    return next(filter(wanted, items))


class RtspCamera:
    """A real server, and a thread that publishes some pictures over and over."""

    def __init__(self, folder, certificate=None, key=None):
        if not shutil.which("mediamtx"):
            pytest.skip("needs the RTSP server mediamtx on PATH")
        self.port, secure_port, self.folder, self.server = free_port(), free_port(), folder, None
        self.url = f"rtsp://{USER}:{PASSWORD}@127.0.0.1:{self.port}/live"
        self.secure_url = f"rtsps://{USER}:{PASSWORD}@127.0.0.1:{secure_port}/live"
        rights = [{"action": "read"}, {"action": "publish"}]
        settings = dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False) | {
            "logLevel": "error",
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp"],
            "authInternalUsers": [{"user": USER, "pass": PASSWORD, "permissions": rights}],
            "paths": {"live": {}},
        }
        if certificate:
            settings["rtspEncryption"] = "optional"
            settings["rtspsAddress"] = f"127.0.0.1:{secure_port}"
            settings["rtspServerCert"], settings["rtspServerKey"] = str(certificate), str(key)
        (folder / "mediamtx.yml").write_text(json.dumps(settings))

    def start(self, pictures, codec="libx264"):
        self.server = subprocess.Popen(["mediamtx", "mediamtx.yml"], cwd=self.folder)
        wait_for_port(self.port, self.server)
        self.publisher = threading.Thread(target=self._publish, args=(pictures, codec))
        self.publisher.start()

    def stop(self):
        if self.server:
            self.server.kill()
            self.server.wait()
            self.publisher.join()

    close = stop

    def _publish(self, pictures, codec):
        options, encoding = {"rtsp_transport": "tcp"}, {"g": "5", "tune": "zerolatency"}
        with suppress(av.FFmpegError), av.open(self.url, "w", "rtsp", options) as container:
            encoding["preset"] = "ultrafast"
            stream = clips.add_stream(container, pictures[0], codec, 10, **encoding)
            for picture in takewhile(lambda _: self.server.poll() is None, cycle(pictures)):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
                time.sleep(0.1)


class Site(ThreadingHTTPServer):
    """Serves a folder without range requests, and with `?chunked` without lengths. For a path in
    `streams` it sends what that generator function yields."""

    def __init__(self, folder, certificate=None, key=None):
        super().__init__(("127.0.0.1", 0), _Page)
        self.folder, self.streams, self.requests = folder, {}, []
        self.url = f"http{'s' * bool(certificate)}://127.0.0.1:{self.server_port}"
        if certificate:
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
            self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, *_):
        """A caller has left, or refused the certificate."""

    def close(self):
        self.shutdown()
        self.server_close()


class _Page(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        path, _, chunked = self.path.partition("?")
        file, stream = self.server.folder / path[1:], self.server.streams.get(path)
        self.server.requests.append(path)
        if not (stream or file.exists()):
            self.send_error(404)
            return
        self.send_response(200)
        if stream or chunked:
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            for part in chain(filter(None, stream() if stream else [file.read_bytes()]), [b""]):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
        else:
            data = file.read_bytes()
            self.send_header("Content-Length", len(data))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


class MjpegCamera(ThreadingHTTPServer):
    """Sends `picture(n)`, a JPEG, as its nth frame. While `flowing` is clear it stalls."""

    def __init__(self, picture):
        super().__init__(("127.0.0.1", 0), _Mjpeg)
        self.picture, self.sent, self.requests = picture, 0, 0
        self.flowing, self.stopped = threading.Event(), False
        self.flowing.set()
        self.url = f"http://{USER}:{PASSWORD}@127.0.0.1:{self.server_port}/mjpeg"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.stopped = True
        self.flowing.set()
        self.shutdown()
        self.server_close()


class _Mjpeg(BaseHTTPRequestHandler):
    def do_GET(self):
        camera = self.server
        camera.requests += 1
        login = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        allowed = self.headers["Authorization"] == f"Basic {login}"
        self.send_response(200 if allowed else 401)
        self.send_header("WWW-Authenticate", 'Basic realm="camera"')
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        with suppress(OSError):
            while allowed and camera.flowing.wait() and not camera.stopped:
                data = camera.picture(camera.sent)
                head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(data)}\r\n\r\n"
                self.wfile.write(head.encode() + data + b"\r\n")
                camera.sent += 1
                time.sleep(1 / RATE)

    def log_message(self, *_):
        pass
