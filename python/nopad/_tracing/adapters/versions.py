"""Checks the version of transformers, because nopad reimplements some of its layers."""

_TESTED_VERSION = "5.27"


def check_transformers_version(version: str) -> None:
    if version.split(".")[:2] != _TESTED_VERSION.split("."):
        raise ImportError(
            f"nopad is tested with transformers {_TESTED_VERSION}, and this is {version}, whose "
            f"layers may compute different results: pip install 'transformers=={_TESTED_VERSION}.*'"
        )
