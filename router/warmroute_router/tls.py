"""The certificate of both front ends."""

import ssl
from pathlib import Path

import grpc

from warmroute_proto.errors import StartError, one_line
from warmroute_router.config import RouterConfig


def grpc_credentials(config: RouterConfig) -> grpc.ServerCredentials | None:
    """None without a certificate. Raises StartError, where gRPC and uvicorn would name no cause."""
    if not config.tls_cert:
        if config.tls_key:
            raise StartError("a TLS key is set, but no certificate")
        return None
    key_path = config.tls_key or config.tls_cert
    try:
        chain, key = Path(config.tls_cert).read_bytes(), Path(key_path).read_bytes()
        # An empty password, since OpenSSL would otherwise ask the terminal for one.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(config.tls_cert, key_path, password="")
    except ssl.SSLError as error:
        raise StartError(
            f"TLS needs a PEM certificate in {config.tls_cert} and its unencrypted key in {key_path}: {one_line(error)}"
        ) from None
    except OSError as error:
        raise StartError(f"cannot read {error.filename} for TLS: {error.strerror}") from None
    return grpc.ssl_server_credentials([(key, chain)])
