"""Keeping the password of a tracking URI out of settings, which are written to many places."""

import json
import os
import re

# The workers of a run inherit this. It maps each URI without its password to the whole.
_KEPT = "MF_TRITON_TRACKING_URIS"
_PASSWORD = re.compile(r"(://[^:/@\s]*:)[^\s]*(?=@)|([?&](?:password|pwd|token)=)[^&\s]*", re.I)


def masked(text: str) -> str:
    return _PASSWORD.sub(lambda found: f"{found[1] or found[2]}***", text)


def hide(uri: str) -> str:
    """The URI without its password, from which `reveal` gets it back."""
    if (hidden := masked(uri)) != uri:
        os.environ[_KEPT] = json.dumps(json.loads(os.environ.get(_KEPT, "{}")) | {hidden: uri})
    return hidden


def reveal(uri: str) -> str:
    return json.loads(os.environ.get(_KEPT, "{}")).get(uri, uri)
