"""Starts Jaeger all-in-one on loopback, behind an OTLP/HTTP endpoint, which Jaeger 1.31 lacks."""

import gzip
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import httpx2
import zipkin
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from serving import serve
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

JAEGER = Path(sys.prefix).parent / "bin" / "jaeger-all-in-one"
# Each of these listeners would otherwise bind a fixed port on every interface.
UNUSED_LISTENERS = [
    "admin.http.host-port",
    "collector.http-server.host-port",
    "http-server.host-port",
    "query.grpc-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
]


def find_free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def start_jaeger():
    """Returns the Zipkin and query ports. It makes three attempts, because another process can bind a port first."""
    for _ in range(3):
        collector, zipkin_port, query = find_free_ports(3)
        ports = dict.fromkeys(UNUSED_LISTENERS, 0) | {
            "collector.grpc-server.host-port": collector,
            "reporter.grpc.host-port": collector,
            "collector.zipkin.host-port": zipkin_port,
            "query.http-server.host-port": query,
        }
        jaeger = subprocess.Popen(
            # The kernel kills Jaeger when this process exits for any reason.
            ["setpriv", "--pdeathsig", "KILL", JAEGER, "--log-level=error"]
            + [f"--{flag}=127.0.0.1:{port}" for flag, port in ports.items()],
            # Jaeger would trace its own queries, to the default agent port.
            env={"JAEGER_DISABLED": "true", "PATH": "/usr/bin:/bin"},
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
        )
        deadline = time.monotonic() + 20
        while jaeger.poll() is None and time.monotonic() < deadline:
            if is_listening(zipkin_port) and is_listening(query):
                return zipkin_port, query
            time.sleep(0.05)
        jaeger.kill()
    sys.exit("Jaeger did not listen within 20 s in any of 3 attempts")


def create_otlp_adapter(zipkin_port):
    client = httpx2.AsyncClient(base_url=f"http://127.0.0.1:{zipkin_port}", trust_env=False)

    async def export_spans(request):
        if request.headers.get("content-type") != "application/x-protobuf":
            return Response("only application/x-protobuf is accepted", 415)
        body = await request.body()
        if request.headers.get("content-encoding") == "gzip":
            body = gzip.decompress(body)
        reply = await client.post("/api/v2/spans", json=zipkin.from_otlp(ExportTraceServiceRequest.FromString(body)))
        if reply.is_error:
            print(f"Jaeger refused spans: {reply.text}", file=sys.stderr)
            return Response(reply.text, reply.status_code)
        return Response(media_type="application/x-protobuf")

    return Starlette(routes=[Route("/v1/traces", export_spans, methods=["POST"])])


if __name__ == "__main__":
    zipkin_port, query_port = start_jaeger()
    serve(create_otlp_adapter(zipkin_port), extra_line=f"query on {query_port}")
