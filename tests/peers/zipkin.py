"""Converts OTLP spans to Zipkin v2 JSON, which Jaeger 1.31 accepts over HTTP."""

KINDS = {2: "SERVER", 3: "CLIENT", 4: "PRODUCER", 5: "CONSUMER"}
STATUS_ERROR = 2


def from_otlp(request):
    return [
        convert_span(span, convert_attributes(group.resource.attributes))
        for group in request.resource_spans
        for scope in group.scope_spans
        for span in scope.spans
    ]


def convert_span(span, resource):
    tags = convert_attributes(span.attributes)
    if span.status.code == STATUS_ERROR:
        tags |= {"error": "true", "otel.status_code": "ERROR", "otel.status_description": span.status.message}
    if span.links:
        # Zipkin has no links.
        tags["otel.links"] = ",".join(f"{link.trace_id.hex()}-{link.span_id.hex()}" for link in span.links)
    converted = {
        "traceId": span.trace_id.hex(),
        "id": span.span_id.hex(),
        "parentId": span.parent_span_id.hex() or None,
        "name": span.name,
        "kind": KINDS.get(span.kind),
        "timestamp": span.start_time_unix_nano // 1000,
        "duration": max(1, (span.end_time_unix_nano - span.start_time_unix_nano) // 1000),
        "localEndpoint": {"serviceName": resource.get("service.name", "unknown_service")},
        "annotations": [{"timestamp": event.time_unix_nano // 1000, "value": event.name} for event in span.events],
        "tags": tags,
    }
    return {key: value for key, value in converted.items() if value is not None}


def convert_attributes(attributes):
    return {attribute.key: format_value(attribute.value) for attribute in attributes}


def format_value(value):
    match value.WhichOneof("value"):
        case None:
            return ""
        case "bool_value":
            return str(value.bool_value).lower()
        case "array_value":
            return ",".join(map(format_value, value.array_value.values))
        case field:
            return str(getattr(value, field))
