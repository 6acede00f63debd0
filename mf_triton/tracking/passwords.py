"""Keeping the password of a tracking URI out of settings, which are written to many places."""

import json
import os
import re

# This environment variable, which workers inherit, maps each masked URI to its original, in JSON.
_KEPT = "MF_TRITON_TRACKING_URIS"
_PASSWORD = re.compile(r"(://[^:/@\s]*:)[^\s]*(?=@)|([?&](?:password|pwd|token)=)[^&\s]*", re.I)


def masked(text: str) -> str:
    """Return the text with the password or token of any URI in it replaced by `***`."""
    return _PASSWORD.sub(lambda found: f"{found[1] or found[2]}***", text)


def hide(uri: str) -> str:
    """Return the URI with its password masked, and keep the original for `reveal`."""
    if (hidden := masked(uri)) != uri:
        os.environ[_KEPT] = json.dumps(json.loads(os.environ.get(_KEPT, "{}")) | {hidden: uri})
    return hidden


def reveal(uri: str) -> str:
    """Return the original of a URI that `hide` masked, or any other URI unchanged."""
    return json.loads(os.environ.get(_KEPT, "{}")).get(uri, uri)
