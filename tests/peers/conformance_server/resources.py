"""The resources that the suite reads."""

import json
import re

from content import IMAGE
from mcp import MCPError, types

RESOURCES = {
    "test://static-text": {"mimeType": "text/plain", "text": "This is the content of the static text resource."},
    "test://static-binary": {"mimeType": IMAGE["mimeType"], "blob": IMAGE["data"]},
    "test://watched-resource": {"mimeType": "text/plain", "text": "This never changes."},
}


async def list_resources(_context, _params):
    return types.ListResourcesResult(
        resources=[
            types.Resource(uri=uri, name=uri.removeprefix("test://"), description=f"Some {body['mimeType']}.")
            for uri, body in RESOURCES.items()
        ]
    )


async def list_templates(_context, _params):
    template = types.ResourceTemplate(uri_template="test://template/{id}/data", name="data", description="Data by ID.")
    return types.ListResourceTemplatesResult(resource_templates=[template])


async def read_resource(_context, params):
    if match := re.fullmatch(r"test://template/([^/]+)/data", params.uri):
        body = {"mimeType": "application/json", "text": json.dumps({"id": match[1]})}
    elif not (body := RESOURCES.get(params.uri)):
        raise MCPError(types.INVALID_PARAMS, "Resource not found", {"uri": params.uri})
    return types.ReadResourceResult(contents=[{"uri": params.uri, **body}])
