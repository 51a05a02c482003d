"""The files of a TLS connection are checked before they are used."""

import ssl

from servicebus.errors import ConfigurationError


def check_tls_files(server: str, ca_file: str | None, cert_file: str | None, key_file: str | None) -> None:
    """Left to a driver, a missing file would look like a network failure."""
    if not (ca_file or cert_file):
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    files = f"ca_file {ca_file!r}"
    try:
        if ca_file:
            context.load_verify_locations(ca_file)
        if cert_file:
            files = f"cert_file {cert_file!r}, or its key,"
            context.load_cert_chain(cert_file, key_file, password="")
    except OSError as error:
        raise ConfigurationError(
            f"{server}'s {files} cannot be loaded: {error.strerror or error}. Name an unencrypted PEM file."
        ) from None
