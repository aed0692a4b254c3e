"""The hash of the kernel cache and its keys. Files that outlive a build have SHA-256 instead."""

from _blake2 import blake2b  # This is `hashlib.blake2b`, without the 3 ms that `hashlib` takes to load OpenSSL.

DIGEST_BYTES = 32


def digest(text: str, data: bytes = b"") -> bytes:
    return blake2b(text.encode(errors="surrogatepass") + data, digest_size=DIGEST_BYTES).digest()
