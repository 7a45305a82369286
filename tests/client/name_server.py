"""A DNS server on loopback that gives every name the same addresses (RFC 1035, 4.1)."""

import socket
import socketserver
import struct
import threading

_A = 1


class NameServer(socketserver.UDPServer):
    def __init__(self, hosts):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hosts = hosts
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def target(self, port):
        """gRPC's spelling of a name together with the server to ask for it."""
        return f"dns://127.0.0.1:{self.server_address[1]}/replicas.test:{port}"

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        query, link = self.request
        end = query.index(0, 12) + 5  # of the question: a name, its type and its class
        hosts = self.server.hosts if query[end - 3] == _A else []
        reply = query[:2] + struct.pack(">5H", 0x8580, 1, len(hosts), 0, 0) + query[12:end]
        for host in hosts:
            reply += struct.pack(">3HIH", 0xC00C, _A, 1, 0, 4) + socket.inet_aton(host)
        link.sendto(reply, self.client_address)
