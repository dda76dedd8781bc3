"""The choices that a caller has in decoding."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DecodeOptions:
    verify_checksums: bool = False
    nvcomp: bool = True  # False keeps ZSTD and GZIP on the host, where damaged input is safe
