"""Reads a server's monitoring port."""

import http.client

MONITOR = "--monitor-listen=127.0.0.1:0"


class Monitor:
    def __init__(self, server):
        """For a server that was started with MONITOR."""
        self.address = server.process.stdout.readline().removeprefix("monitoring on ").strip()

    def get(self, path):
        connection = http.client.HTTPConnection(self.address, timeout=10)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def metrics(self):
        """Each sample's value, by its name without `tenside_` and with its labels."""
        lines = self.get("/metrics")[1].splitlines()
        samples = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name.removeprefix("tenside_"): float(value) for name, value in samples}
