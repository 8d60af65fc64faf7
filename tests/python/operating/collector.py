"""An OpenTelemetry collector on loopback, which keeps what it is sent."""

import concurrent.futures
import threading

import grpc


class Collector:
    def __init__(self, credentials=None, **options):
        from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc

        self.requests = []
        self.headers = {}
        self.answers = threading.Event()
        self.answers.set()
        self.abandoned = threading.Event()
        self.server = grpc.server(concurrent.futures.ThreadPoolExecutor(1), **options)
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self.server)
        if credentials:
            port = self.server.add_secure_port("127.0.0.1:0", credentials)
        else:
            port = self.server.add_insecure_port("127.0.0.1:0")
        self.address = f"127.0.0.1:{port}"
        self.url = f"{'https' if credentials else 'http'}://{self.address}"
        self.server.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.answers.set()
        self.server.stop(0).wait()

    def Export(self, request, context):
        from opentelemetry.proto.collector.trace.v1 import trace_service_pb2

        self.headers = dict(context.invocation_metadata())
        self.requests.append(request)
        if not self.answers.is_set():
            context.add_callback(self.abandoned.set)
            self.answers.wait()
        return trace_service_pb2.ExportTraceServiceResponse()

    def batches(self):
        return [batch for request in self.requests for batch in request.resource_spans]

    def spans(self):
        """By the name of their method."""
        scopes = [scope for batch in self.batches() for scope in batch.scope_spans]
        return {span.name.partition("/")[2]: span for scope in scopes for span in scope.spans}

    def resource(self):
        return attributes(self.batches()[0].resource)


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}
