"""Takes passwords and signatures out of URLs, so that they can be shown and stored."""

import re

_SECRETS = re.compile(
    r"""
      (?<=://)[^\s/:@]{0,512}:(?!\d{1,5}(?:[/?#\s]|$))[^\s/]{0,2048}@  # user:password@
    | (?<=://)[^\s/:@]{0,512}:(?!\d{1,5}(?:[/?#\s]|$))\S{0,2048}?@     # with a slash in it
    | (?:(?<=http://)|(?<=https://))[^\s/?]{1,2048}@                   # a token alone
    """,
    re.VERBOSE | re.IGNORECASE,
)
_QUERY = re.compile(r"""(://[^\s?]{0,2048})\?[^\s='"]{1,256}=(?:[^\s'"]*[^\s'".,:;)])?""")
_SPACED = re.compile(r"(?<=://)[^/:@]*:[^/]*@")


def without_secrets(text: str) -> str:
    """Return `text` with no user, password or query string in any URL that it holds."""
    return _QUERY.sub(r"\1", _SECRETS.sub("", text)) if "://" in text else text


def public_url(url: str) -> str:
    """Return one URL without its secrets, also if they have spaces. A path is left as it is."""
    return without_secrets(_SPACED.sub("", url, count=1))
