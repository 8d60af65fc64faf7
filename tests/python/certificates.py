"""Makes certificates for tests, with the openssl command."""

import dataclasses
import pathlib
import subprocess
import tempfile

LOOPBACK = "DNS:localhost,IP:127.0.0.1"


@dataclasses.dataclass
class Certificate:
    cert: pathlib.Path
    key: pathlib.Path

    def issue(self, subject="/CN=tenside", names=LOOPBACK):
        """A certificate that this one has signed, for a server or a client."""
        extensions = [
            "basicConstraints=CA:FALSE",
            *[f"subjectAltName=critical,{names}"] * bool(names),
        ]
        return _make(
            self.cert.parent.parent, subject, extensions, "-CA", self.cert, "-CAkey", self.key
        )

    def server_flags(self):
        return [f"--tls-cert={self.cert}", f"--tls-key={self.key}"]


def authority(folder):
    return _make(folder, "/CN=a test authority", ["basicConstraints=critical,CA:TRUE"])


def _make(folder, subject, extensions, *signer):
    place = pathlib.Path(tempfile.mkdtemp(dir=folder))
    made = Certificate(place / "cert.pem", place / "key.pem")
    command = [
        *(
            "openssl",
            "req",
            "-x509",
            "-config",
            "/dev/null",
            "-days",
            "2",
            "-noenc",
            "-subj",
            subject,
        ),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", *signer),
        *(word for extension in extensions for word in ("-addext", extension)),
        *("-out", made.cert, "-keyout", made.key),
    ]
    subprocess.run(command, check=True, capture_output=True)
    return made
