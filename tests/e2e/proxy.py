"""A TCP proxy on loopback whose line can be cut."""

import select
import socket
import socketserver
import threading
from contextlib import suppress


class Proxy(socketserver.ThreadingTCPServer):
    """While `cut`, requests already sent on may still be carried out, but no reply returns."""

    daemon_threads = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target = ("127.0.0.1", target_port)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.cut = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.cut = True
        self.shutdown()
        self.server_close()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(self.server.target) as far:
            other = {self.request: far, far: self.request}
            while not self.server.cut:
                for end in select.select(list(other), [], [], 0.1)[0]:
                    data = end.recv(1 << 16)
                    if not data or self.server.cut:
                        return
                    other[end].sendall(data)
