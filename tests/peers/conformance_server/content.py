"""Content blocks and requests for input, as they appear on the wire."""

import base64
import io
import struct
import wave
import zlib


def build_png():
    def build_chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", 1, 1, 8, 2, 0, 0, 0)
    red_pixel = zlib.compress(b"\0\xff\0\0")
    return (
        b"\x89PNG\r\n\x1a\n"
        + build_chunk(b"IHDR", header)
        + build_chunk(b"IDAT", red_pixel)
        + build_chunk(b"IEND", b"")
    )


def build_wav():
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(16))
    return file.getvalue()


IMAGE = {"type": "image", "mimeType": "image/png", "data": base64.b64encode(build_png()).decode()}
AUDIO = {"type": "audio", "mimeType": "audio/wav", "data": base64.b64encode(build_wav()).decode()}
ROOTS_REQUEST = {"method": "roots/list", "params": {}}


def build_text(value):
    return {"type": "text", "text": value}


def build_embedded_resource(uri, value, mime_type="text/plain"):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": mime_type, "text": value}}


def build_object_schema(**types):
    properties = {name: {"type": kind} for name, kind in types.items()}
    return {"type": "object", "properties": properties, "required": list(types)}


def build_elicitation(message, **types):
    return {
        "method": "elicitation/create",
        "params": {"message": message, "requestedSchema": build_object_schema(**types)},
    }


def build_sampling_request(prompt):
    messages = [{"role": "user", "content": build_text(prompt)}]
    return {"method": "sampling/createMessage", "params": {"messages": messages, "maxTokens": 100}}
