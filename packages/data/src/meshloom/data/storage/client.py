"""An obstore client from `storage_options`, in obstore's spelling or in boto3's."""

import base64
import importlib.util
import os
import re
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from meshloom.data.errors import OptionError
from meshloom.data.urls import public_url

_ALIASES = {
    "aws_access_key_id": "access_key_id",
    "aws_secret_access_key": "secret_access_key",
    "aws_session_token": "session_token",
    "endpoint_url": "endpoint",
    "aws_endpoint": "endpoint",
    "region_name": "region",
    "anon": "skip_signature",
}
# Enough to outlast a server's restart; the random waits grow from 0.1 s up to 5 s.
RETRIES = {
    "max_retries": 600,  # so that the time is the limit
    "retry_timeout": timedelta(seconds=60),
    "backoff": {
        "init_backoff": timedelta(seconds=0.1),
        "max_backoff": timedelta(seconds=5),
        "base": 3,
    },
}
# obstore's default allows 30 s for a whole download, however large. Stalls are caught instead.
_TIMEOUTS = {"timeout": timedelta(hours=6), "read_timeout": timedelta(seconds=60)}


def connect(url: str, options: Mapping[str, Any]) -> Any:
    """Return an obstore store. No request is sent."""
    from obstore import store
    from obstore.exceptions import BaseError

    config = {_ALIASES.get(k.lower(), k.lower()): v for k, v in options.items() if v is not None}
    shared = {
        "retry_config": {**RETRIES, **config.pop("retry_config", {})},
        "client_options": {"allow_http": True, **_TIMEOUTS, **config.pop("client_options", {})},
    }
    if url.startswith("s3"):
        _complete_s3(config)
    elif url.startswith("http"):
        url = _with_login_as_header(url, shared["client_options"])
    # from_url takes some public HTTPS hosts for buckets and then looks for credentials.
    build: Any = store.HTTPStore.from_url if url[:4] == "http" and not config else store.from_url
    try:
        return build(url, **shared, **config)
    except (BaseError, TypeError, ValueError) as error:
        raise OptionError(
            f"Cannot open {public_url(url)} with these storage_options: {cause(error)}"
        ) from None


def cause(error: BaseException) -> str:
    """Return obstore's message without its debugging dump."""
    return str(error).split("\n\nDebug source", 1)[0].strip()


def _with_login_as_header(url: str, client_options: dict[str, Any]) -> str:
    """Return `url` without its user and password, which obstore would print but not send."""
    if not (match := re.match(r"\w+://(([^/?#]*)@)", url)):
        return url
    user, _, password = map(unquote, match[2].partition(":"))
    login = base64.b64encode(f"{user}:{password}".encode()).decode()
    given = client_options.get("default_headers", {})
    client_options["default_headers"] = {"Authorization": f"Basic {login}", **given}
    return url.replace(match[1], "", 1)


def _complete_s3(config: dict[str, Any]) -> None:
    if (botocore := config.pop("config", None)) is not None:
        if type(botocore.signature_version).__name__ == "UNSIGNED":
            config["skip_signature"] = True
        if botocore.region_name:
            config.setdefault("region", botocore.region_name)
    profile = config.pop("profile_name", None)
    if profile or _only_boto3_has_keys(config):
        _use_boto3_credentials(config, profile)


def _only_boto3_has_keys(config: Mapping[str, Any]) -> bool:
    """obstore does not read ~/.aws, where most people keep their keys."""
    given = {"access_key_id", "skip_signature", "credential_provider"} & set(config)
    if given or {"AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"} & set(os.environ):
        return False
    keys = Path(os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")).expanduser()
    return ("AWS_PROFILE" in os.environ or keys.exists()) and _has_boto3()


def _has_boto3() -> bool:
    return importlib.util.find_spec("boto3") is not None


def _use_boto3_credentials(config: dict[str, Any], profile: str | None) -> None:
    if not _has_boto3():
        raise OptionError("An AWS profile needs `pip install boto3`.")
    from obstore.auth.boto3 import Boto3CredentialProvider

    errors = importlib.import_module("botocore.exceptions")
    try:
        session = importlib.import_module("boto3").Session(profile_name=profile)
        config["credential_provider"] = Boto3CredentialProvider(session)
    except (errors.BotoCoreError, ValueError) as error:
        raise OptionError(f"Cannot load AWS credentials: {error}.") from None
