"""Runs the chart's replicas and its HAProxy on loopback."""

import contextlib
import re

from deploy.local_pod import LocalPod, http_get
from deploy.name_server import name_server
from deploy.programs import wait_for

from deploy import manifests


class LocalPool(contextlib.ExitStack):
    """`replicas` has the pods by name, and `address` is what clients call."""

    def __init__(self, folder, values, sources):
        super().__init__()
        self.folder, self.replicas = folder, {}
        self.objects = manifests.chart(values)
        self.stateful_set = self.objects[f"StatefulSet/{manifests.RELEASE}"]["spec"]
        self.sources = sources | {
            each["metadata"]["name"]: each["data"]
            for each in self.objects.values()
            if each["kind"] == "ConfigMap"
        }

    def start(self):
        self.dns = self.enter_context(name_server())
        for ordinal in range(self.stateful_set["replicas"]):
            self.start_replica(f"{manifests.RELEASE}-{ordinal}")

        name = f"{manifests.RELEASE}-proxy"
        self.proxy = self.pod(name, self.objects[f"Deployment/{name}"]["spec"])
        # A pod has its own resolv.conf, and a process does not.
        path = self.proxy.folder / "configuration/haproxy.cfg"
        before, after = path.read_text().split("parse-resolv-conf")
        path.write_text(f"{before}nameserver test 127.0.0.1:{self.dns.server_address[1]}{after}")
        self.enter_context(self.proxy.running())
        self.address = f"{self.proxy.address}:50051"
        self.wait_until_balancing(self.replicas)

    def pod(self, name, workload):
        spec = workload["template"]["spec"]
        [container] = spec["containers"]
        return LocalPod(name, spec, container, self.folder, self.sources)

    def start_replica(self, name):
        """Like a new pod, it has a new address even if its name is old."""
        pod = self.replicas[name] = self.pod(name, self.stateful_set)
        domain = f"{self.stateful_set['serviceName']}.{manifests.NAMESPACE}.svc.cluster.local"
        self.dns.records[f"{name}.{domain}"] = pod.address
        self.enter_context(pod.running())

    def wait_until_balancing(self, names):
        """Waits until the proxy sends calls without a session to these replicas, and no others."""
        up = r'^haproxy_server_status\{proxy="ready",server="(.*)",state="UP"\} 1$'

        def look():
            _, metrics = http_get(self.proxy.address, 9464, "/metrics?scope=server")
            return set(re.findall(up, metrics, re.M)) == set(names)

        wait_for(look, f"the proxy to balance over {sorted(names)}")
