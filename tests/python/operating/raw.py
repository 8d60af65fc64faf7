"""Just enough HTTP/2 to make the calls that no gRPC library would: slow, cut short or unread."""

import contextlib
import socket
import struct

DATA, HEADERS, RST_STREAM, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
INITIAL_WINDOW_SIZE = 4
END_STREAM, ACK, END_HEADERS = 1, 1, 4


class RawConnection:
    def __init__(self, address):
        host, port = address.rsplit(":", 1)
        self.socket = socket.create_connection((host, int(port)), timeout=10)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file = self.socket.makefile("rb")
        self.socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self.send(SETTINGS, 0, 0)
        self.stream = -1

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def send(self, kind, flags, stream, payload=b""):
        self.socket.sendall(frame(kind, flags, stream, payload))

    def call(self, method, body, end=False, headers=()):
        """Starts a call with the first bytes of its body."""
        self.stream += 2
        block = header_block(f"/tenside.v1.TensorService/{method}", headers)
        self.send(HEADERS, END_HEADERS, self.stream, block)
        self.send(DATA, END_STREAM * end, self.stream, body)

    def frames(self):
        """The kind and flags of each frame until the server closes. It answers pings, and gives no
        window for more data."""
        # A close that leaves our bytes unread comes as a reset.
        with contextlib.suppress(ConnectionError):
            while head := self.file.read(9):
                payload = self.file.read(int.from_bytes(head[:3], "big"))
                if head[3] in (SETTINGS, PING) and not head[4] & ACK:
                    self.send(head[3], ACK, 0, payload * (head[3] == PING))
                yield head[3], head[4]

    def wait_for_windows(self):
        """From then on, the server's larger window for the connection applies."""
        assert any(kind == WINDOW_UPDATE for kind, _ in self.frames())

    def ask_for_large_windows(self):
        """An upload, even one that fails, has the server widen the windows of later streams."""
        self.wait_for_windows()
        self.call("Upload", b"", end=True)
        assert any(kind == SETTINGS and not flags & ACK for kind, flags in self.frames())

    def ping(self):
        """Returns once the server has read all that was sent before."""
        self.send(PING, 0, 0, bytes(8))
        assert any(kind == PING and flags & ACK for kind, flags in self.frames())

    def open_windows(self):
        """Lets the server send all that it likes, so that only the socket holds it back."""
        self.send(SETTINGS, 0, 0, struct.pack(">HI", INITIAL_WINDOW_SIZE, 1 << 30))
        self.send(WINDOW_UPDATE, 0, 0, struct.pack(">I", 1 << 30))

    def wait_for_status(self):
        assert any(kind == HEADERS and flags & END_STREAM for kind, flags in self.frames())


def frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + payload


def header_block(path, headers=()):
    fields = {
        ":method": "POST",
        ":scheme": "http",
        ":path": path,
        ":authority": "localhost",
        "content-type": "application/grpc",
        **dict(headers),
    }
    return b"".join(bytes([0, len(k), *k.encode(), len(v), *v.encode()]) for k, v in fields.items())


def prefix(length):
    return struct.pack(">BI", 0, length)


def framed(message):
    return prefix(message.ByteSize()) + message.SerializeToString()
