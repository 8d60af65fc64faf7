"""Stands in for a cluster's DNS: answers A queries on loopback from a dict."""

import contextlib
import socket
import socketserver
import struct
import threading

HEADER_BYTES = 12
TYPE_A = 1
ANSWER, NO_SUCH_NAME = 0x8580, 0x8583


class Query(socketserver.BaseRequestHandler):
    def handle(self):
        query, connection = self.request
        labels, at = [], HEADER_BYTES
        while size := query[at]:
            labels.append(query[at + 1 : at + 1 + size].decode())
            at += 1 + size
        (kind,) = struct.unpack_from("!H", query, at + 1)
        address = self.server.records.get(".".join(labels))

        flags, record = ANSWER, b""
        if address is None:
            flags = NO_SUCH_NAME
        elif kind == TYPE_A:
            # The name is a pointer to the question's.
            record = struct.pack("!HHHIH", 0xC000 | HEADER_BYTES, TYPE_A, 1, 5, 4)
            record += socket.inet_aton(address)
        header = query[:2] + struct.pack("!5H", flags, 1, bool(record), 0, 0)
        connection.sendto(header + query[HEADER_BYTES : at + 5] + record, self.client_address)


@contextlib.contextmanager
def name_server():
    """A server with `records` from name to address."""
    with socketserver.UDPServer(("127.0.0.1", 0), Query) as server:
        server.records = {}
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield server
        finally:
            server.shutdown()
