"""A real Kubernetes control plane on loopback. It has no kubelet, so its Pods never start."""

import contextlib
import json
import os
import secrets
import socket

from deploy.programs import Refused, background, output, wait_for

CONTROLLERS = (
    "deployment,replicaset,statefulset,serviceaccount,endpointslice,resource-claim-controller"
)


class Namespace:
    """kubectl and helm, in one namespace."""

    def __init__(self, folder, name):
        self.name = name
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "KUBECONFIG": str(folder / "kubeconfig"),
        }

    def run(self, program, *arguments, given=None):
        """`given` goes to standard input as JSON."""
        command = [program, f"--namespace={self.name}", *arguments]
        return output(*command, input=json.dumps(given), env=self.environment)

    def create(self, manifest):
        self.run("kubectl", "create", "--validate=strict", "--filename=-", given=manifest)

    def list(self, kind, *flags):
        """The objects of a kind, by name."""
        items = json.loads(self.run("kubectl", "get", kind, "--output=json", *flags))["items"]
        return {item["metadata"]["name"]: item for item in items}

    def wait_for(self, count, kind, *flags):
        def look():
            found = self.list(kind, *flags)
            return len(found) == count and found

        return wait_for(look, f"{count} {kind}")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def write_credentials(folder, port):
    token = secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    output("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
    cluster = {
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": str(folder / "apiserver.crt"),
    }
    configuration = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(configuration))


@contextlib.contextmanager
def control_plane(folder):
    """Gives a function that makes a namespace in which restricted pod security is enforced."""
    port, *etcd_ports = free_ports(3)
    clients, peers = (f"http://127.0.0.1:{each}" for each in etcd_ports)
    write_credentials(folder, port)
    etcd = [
        "etcd",
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
        "--unsafe-no-fsync",
    ]
    api_server = [
        "kube-apiserver",
        f"--etcd-servers={clients}",
        "--bind-address=127.0.0.1",
        f"--secure-port={port}",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens.csv",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--service-account-key-file={folder}/accounts.key",
        f"--service-account-signing-key-file={folder}/accounts.key",
        "--service-cluster-ip-range=198.51.100.0/24",
    ]
    controllers = [
        "kube-controller-manager",
        f"--kubeconfig={folder}/kubeconfig",
        f"--controllers={CONTROLLERS}",
        "--leader-elect=false",
        "--secure-port=0",
        f"--flex-volume-plugin-dir={folder}/plugins",
    ]
    default = Namespace(folder, "default")

    def is_ready():
        with contextlib.suppress(Refused):
            return default.run("kubectl", "get", "--raw=/readyz")

    def restricted(name):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": name, "labels": labels}
        default.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        namespace = Namespace(folder, name)
        namespace.wait_for(1, "serviceaccounts")
        return namespace

    with background(etcd, folder / "etcd.log"), background(api_server, folder / "api.log"):
        wait_for(is_ready, "the API server", seconds=120)
        with background(controllers, folder / "controllers.log"):
            yield restricted
