"""A bare HTTP/2 caller, since a gRPC client cannot stop half way through a message."""

import socket
import struct
import threading
from contextlib import suppress

from h2.connection import H2Connection
from h2.events import PingAckReceived, StreamEnded, StreamReset
from h2.exceptions import StreamClosedError
from h2.settings import SettingCodes

from ssdserve.errors import CODE_TRAILER
from tests.server.rig import PATIENCE, wait_until

DETECT, STREAM = "/ssdserve.v1.Detector/Detect", "/ssdserve.v1.Detector/DetectStream"


def framed(message):
    return struct.pack(">BI", 0, len(message)) + message


class Uploader:
    """One connection. If `deaf`, it makes no room for replies."""

    def __init__(self, address, deaf=False):
        host, _, port = address.rpartition(":")
        self._socket = socket.create_connection((host, int(port)), PATIENCE)
        self._changed = threading.Condition()
        self._headers, self._open, self._pongs = {}, True, 0
        self.ended = {}  # the calls, in the order of their ends
        self._h2 = H2Connection()
        self._h2.initiate_connection()
        self._h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 0 if deaf else 1 << 20})
        self._h2.increment_flow_control_window(1 << 30)
        self._flush()
        threading.Thread(target=self._listen, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def begin(self, path=DETECT):
        with self._changed:
            call = self._headers_for(path)
            self._flush()
        return call

    def burst(self, message, count, path=DETECT):
        """Whole calls, all in one write."""
        calls = []
        with self._changed:
            for _ in range(count):
                calls.append(self._headers_for(path))
                self._h2.send_data(calls[-1], message, end_stream=True)
            self._flush()
        return calls

    def wait_until_received(self):
        """gRPC answers a ping on its own threads, once it has read all that came before."""
        with self._changed:
            before = self._pongs
            self._h2.ping(bytes(8))
            self._flush()
            assert self._changed.wait_for(lambda: self._pongs > before, PATIENCE)

    def send(self, call, data):
        """As much as the server takes before it ends the call."""
        data = memoryview(data)
        while data and self._open and call not in self.ended:
            with self._changed, suppress(StreamClosedError, ConnectionError):
                window = self._h2.local_flow_control_window(call)
                if room := min(window, self._h2.max_outbound_frame_size, 1 << 18):
                    self._h2.send_data(call, bytes(data[:room]))
                    self._flush()
                    data = data[room:]
                else:
                    assert self._changed.wait(PATIENCE)

    def finish(self, call, data):
        self.send(call, data)
        with self._changed, suppress(StreamClosedError):
            self._h2.end_stream(call)
            self._flush()
        return wait_until(lambda: self.outcome(call))

    def outcome(self, call):
        """`ok`, our error code, `ended by gRPC`, or None while the call is open."""
        if call not in self.ended:
            return None
        if (headers := self._headers[call]).get(b"grpc-status") == b"0":
            return "ok"
        return headers.get(CODE_TRAILER.encode(), b"ended by gRPC").decode()

    def _headers_for(self, path):
        request = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "test"}
        request |= {"content-type": "application/grpc", "te": "trailers"}
        call = self._h2.get_next_available_stream_id()
        self._headers[call] = {}
        self._h2.send_headers(call, list(request.items()))
        return call

    def _listen(self):
        with suppress(OSError):
            while data := self._socket.recv(1 << 16):
                with self._changed:
                    for event in self._h2.receive_data(data):
                        if headers := getattr(event, "headers", None):
                            self._headers[event.stream_id] |= dict(headers)
                        elif isinstance(event, StreamEnded | StreamReset):
                            self.ended.setdefault(event.stream_id)
                        self._pongs += isinstance(event, PingAckReceived)
                    self._flush()
                    self._changed.notify_all()
        with self._changed:
            self._open = False
            self._changed.notify_all()

    def _flush(self):
        self._socket.sendall(self._h2.data_to_send())
