"""A loopback relay to a test's server, which breaks connections or damages bytes on request."""

import contextlib
import socket
import threading


class Relay:
    """`cuts[direction]` has the byte counts at which to break; `passed` counts what got through."""

    def __init__(self, address, path=None):
        """It listens on a Unix socket at `path`, if that is given."""
        host, port = address.rsplit(":", 1)
        self._target = (host, int(port))
        if path:
            self._listener = socket.create_server(path, family=socket.AF_UNIX)
            self.address = f"unix://{path}"
        else:
            self._listener = socket.create_server(("127.0.0.1", 0))
            self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.cuts = {"up": [], "down": []}
        self.passed = {"up": 0, "down": 0}
        self.connections = 0
        self.on_cut = lambda: None
        self.barred = None  # Bytes at which to break every time.
        self.swap = None  # (old, new): replaces the first run of these bytes, in either direction.
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self.connections += 1
                threading.Thread(target=self._serve, args=(near,), daemon=True).start()

    def _serve(self, near):
        with near, socket.create_connection(self._target) as far:
            down = threading.Thread(target=self._pump, args=(far, near, "down"), daemon=True)
            down.start()
            self._pump(near, far, "up")
            down.join()

    def _pump(self, source, sink, direction):
        cuts = self.cuts[direction]
        if sink.family != socket.AF_UNIX:
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if is_due := cuts and self.passed[direction] + len(data) > cuts[0]:
                    cuts.pop(0)
                if is_due or (self.barred and self.barred in data):
                    self.on_cut()
                    break
                if self.swap and self.swap[0] in data:
                    data, self.swap = data.replace(*self.swap, 1), None
                self.passed[direction] += len(data)
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
