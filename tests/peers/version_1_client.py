"""Presents an X.509 version 1 certificate, signed with ca.key, to the URL given. Prints `refused` or `accepted`."""

import base64
import ssl
import sys
import urllib.error
import urllib.request
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def encode_der(tag: int, body: bytes) -> bytes:
    size = len(body).to_bytes(2).lstrip(b"\0")
    return bytes([tag]) + (size if len(body) < 128 else bytes([128 + len(size)]) + size) + body


def split_der_sequence(sequence: bytes) -> list[bytes]:
    def get_content_range(data: bytes) -> tuple[int, int]:
        header_length = 2 if data[1] < 128 else 2 + data[1] - 128
        return header_length, header_length + (data[1] if header_length == 2 else int.from_bytes(data[2:header_length]))

    rest, elements = sequence[get_content_range(sequence)[0] :], []
    while rest:
        elements.append(rest[: get_content_range(rest)[1]])
        rest = rest[get_content_range(rest)[1] :]
    return elements


# Version 1 is version 3 without its first field (the version) and its last (the extensions).
certificate = x509.load_pem_x509_certificate(Path("client.pem").read_bytes())
fields = split_der_sequence(certificate.tbs_certificate_bytes)[1:-1]
unsigned = encode_der(0x30, b"".join(fields))
key = serialization.load_pem_private_key(Path("ca.key").read_bytes(), None)
signature = key.sign(unsigned, ec.ECDSA(hashes.SHA256()))
signed = encode_der(0x30, unsigned + fields[1] + encode_der(3, b"\0" + signature))
Path("old.pem").write_text(f"{ssl.PEM_HEADER}\n{base64.encodebytes(signed).decode()}{ssl.PEM_FOOTER}\n")

context = ssl.create_default_context(cafile="ca.pem")
context.load_cert_chain("old.pem", "client.key")
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
try:
    opener.open(sys.argv[1], timeout=60)
    print("accepted")
except urllib.error.HTTPError:
    print("accepted")
except OSError:
    print("refused")
