"""Keep the passwords and signatures in a recipe's URLs out of what is stored and printed."""

import re
from typing import Any

HIDDEN = "***"

_PASSWORD = re.compile(r"(://[^/\s:@]*:)[^/\s]*(?=@)")
_TOKEN_AS_USER = re.compile(r"(https?://)[^/\s:@]+(?=@)")
_SIGNATURE = re.compile(
    r"([?&][\w.-]*(?:sig|token|key|secret|pass|pwd|credential|auth|policy)[\w.-]*=)[^&#\s]+", re.I
)


def without_secrets(value: Any) -> Any:
    """Return JSON data with `HIDDEN` in place of each secret part of a URL."""
    if isinstance(value, dict):
        return {key: without_secrets(child) for key, child in value.items()}
    if isinstance(value, list):
        return list(map(without_secrets, value))
    if isinstance(value, str) and re.match(r"[\w+.-]+://", value):
        for pattern in (_PASSWORD, _TOKEN_AS_USER, _SIGNATURE):
            value = pattern.sub(rf"\1{HIDDEN}", value)
    return value


def has_hidden_secret(value: Any) -> bool:
    """Whether JSON data has a URL from which `without_secrets` has taken something."""
    if isinstance(value, dict | list):
        return any(map(has_hidden_secret, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(re.search(r"://.*(\*{3}@|[?&][^=]+=\*{3})", value))
