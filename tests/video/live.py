"""Cameras on loopback: MediaMTX for RTSP, and Motion JPEG over HTTP."""

import base64
import json
import shutil
import socket
import subprocess
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import pytest

from tests.video import clips

USER, PASSWORD = "admin", "hunter2"
RATE = 20


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class RtspCamera:
    """A real server, and a thread that publishes one picture over and over."""

    def __init__(self, folder):
        if not shutil.which("mediamtx"):
            pytest.skip("needs the RTSP server mediamtx on PATH")
        self.port, self.folder, self.server = free_port(), folder, None
        self.url = f"rtsp://{USER}:{PASSWORD}@127.0.0.1:{self.port}/live"
        rights = [{"action": "read"}, {"action": "publish"}]
        settings = dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False) | {
            "logLevel": "error",
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp"],
            "authInternalUsers": [{"user": USER, "pass": PASSWORD, "permissions": rights}],
            "paths": {"live": {}},
        }
        (folder / "mediamtx.yml").write_text(json.dumps(settings))

    def start(self, picture, codec="libx264"):
        self.server = subprocess.Popen(["mediamtx", "mediamtx.yml"], cwd=self.folder)
        while True:
            assert self.server.poll() is None
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                break
            time.sleep(0.02)
        self.publisher = threading.Thread(target=self._publish, args=(picture, codec))
        self.publisher.start()

    def stop(self):
        if self.server:
            self.server.kill()
            self.server.wait()
            self.publisher.join()

    def _publish(self, picture, codec):
        options = {"rtsp_transport": "tcp"}
        with suppress(av.FFmpegError), av.open(self.url, "w", "rtsp", options) as container:
            stream = clips.add_stream(container, picture, codec, RATE, g="5", tune="zerolatency")
            while self.server.poll() is None:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
                time.sleep(1 / RATE)


class MjpegCamera(ThreadingHTTPServer):
    """Sends `picture(n)`, a JPEG, as its nth frame. While `flowing` is clear it stalls."""

    def __init__(self, picture):
        super().__init__(("127.0.0.1", 0), _Mjpeg)
        self.picture, self.sent, self.requests = picture, 0, 0
        self.flowing, self.stopped = threading.Event(), False
        self.flowing.set()
        self.url = f"http://{USER}:{PASSWORD}@127.0.0.1:{self.server_port}/mjpeg"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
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
