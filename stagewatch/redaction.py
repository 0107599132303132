"""Which environment values are secret, and their removal from text."""

import re
from collections.abc import Mapping

MASK = "[redacted]"
SHORTEST_SECRET = 6
"""Masking a shorter value would garble ordinary text, and give the value away by its gaps."""

_SECRET_NAME = re.compile(
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|WEBHOOK|(TOKEN|KEY)(_|\d|$)"
    r"|(^|_)(PASS|PAT|DSN|AUTH|AUTHORIZATION)$|_PWD$",
    re.IGNORECASE,
)
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")


def is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _PASSWORD_IN_URL.search(value))


class Redactor:
    """Masks the secret values of some environments wherever they appear."""

    def __init__(self, *environments: Mapping[str, str]) -> None:
        secrets: set[str] = set()
        for environment in environments:
            for name, value in environment.items():
                if is_secret(name, value):
                    # Logs are read by the line, so each line of a key file counts alone.
                    secrets.update(line.strip() for line in value.splitlines())
                    secrets.update(_PASSWORD_IN_URL.findall(value))
        long_enough = (secret for secret in secrets if len(secret) >= SHORTEST_SECRET)
        self._secrets = sorted(long_enough, key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return text
