"""These functions read a URL's scheme, and show URLs without their secrets."""

import re

# Up to the last "@" before the next URL, since people leave "@" and "/" unescaped in passwords.
_PASSWORD = re.compile(r"(://[^:/@\s]*:)(?:(?!://)\S)*@")
_SECRET_OPTION = re.compile(r"(?i)([?&;][\w.]{0,64}(?:password|secret|token|properties)\w{0,64}=)[^&\s]*")
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*(?=://)")


def read_url(url: str) -> tuple[str | None, str]:
    """Give the scheme, and the URL as drivers want it: its scheme in lower case, and no space around it."""
    url = url.strip()
    if (found := _SCHEME.match(url)) is None:
        return None, url
    scheme = found[0].lower()
    return scheme, scheme + url[found.end() :]


def redact(text: str) -> str:
    """Replace the password of every URL in the text with stars."""
    return _SECRET_OPTION.sub(r"\1***", _PASSWORD.sub(r"\1***@", text))
