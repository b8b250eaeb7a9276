"""The parts of an address that may be stored or printed. Any part that is not known to be safe may be a secret."""

import os
import re
from typing import Any
from urllib.parse import unquote

_HOST = r"(\[[\da-fA-F:.]+\]|[\w.-]*)(:\d+)?"
_OBJECT_STORES = r"s3a?|gc?s|az|abfss?|hf"
# Before the @ these schemes have a container or a user's name, where others may have a token.
_WITH_NAMES = r"az|abfss?|(postgres(ql)?|mysql|mariadb|mssql|oracle)(\+\w+)?"
_SAFE_QUERY = r"\?((format|download|raw|sslmode|driver|charset|connect_timeout|application_name)=[\w.+-]*(&|$))+"
_SECRET_VARIABLE = r"SECRET|PASSW|TOKEN|KEY|CREDENTIAL|CONNECTION_STRING|AUTH_STRING"
# Hiding a shorter variable would only garble a message.
_SHORTEST_SECRET = 4


def public(address: str, *, answered: bool = False) -> str:
    """The scheme, host, port and path of a URL, and any of its user and query that are known to be safe.

    An @ after the host may end a password that holds a /, ? or #, unless the host has `answered` to this URL.
    """
    if not (parts := re.fullmatch(r"(?s)(.*?)://(?:([^/?#]*)@)?([^/?#]*)(.*)", address)):
        return address
    scheme, user, host, rest = parts.groups("")
    in_store = re.fullmatch(_OBJECT_STORES, scheme.lower()) and ":" not in user + host
    if "@" in rest and (user or host) and not (in_store or answered):
        before, _, after = rest.rpartition("@")
        return f"{scheme}://***" + ("" if re.search("[?#;]", before) else public(f"://{after}").replace("://", "@", 1))
    if not re.fullmatch(_HOST, host):
        return f"{scheme}://***"
    name = f"{user}@" if re.fullmatch(_WITH_NAMES, scheme.lower()) and re.fullmatch(r"[\w.@$-]+", user) else ""
    # In an object store, a ? that starts no parameter is a glob.
    path = re.split(r"\?[\w.%-]+=|#|::" if in_store else r"[?#;]|::", rest)[0]
    query = rest.removeprefix(path)
    return f"{scheme}://{name}{host}{path}{query if not query or re.fullmatch(_SAFE_QUERY, query) else '?***'}"


def public_values(value: Any) -> Any:
    """A study's keys, or the value of one, with each URL among them cut to its public parts."""
    if isinstance(value, dict):
        return {key: public_values(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(public_values, value))
    return public(value) if isinstance(value, str) and re.match(r"\W*[\w+:]+://", value) else value


def without_secrets(message: str, address: str = "") -> str:
    """A library's message, less what is not public in `address`, in the environment or in a URL that it quotes."""
    hidden: set[str] = set()
    for key, value in sorted([("", address), *os.environ.items()], key=lambda pair: -len(pair[1])):
        if re.search(_SECRET_VARIABLE, key.upper()) and len(value) >= _SHORTEST_SECRET:
            message = message.replace(value, "***")
        # A client that misreads a URL quotes any piece of it, so each word counts, but for the names of parameters.
        hidden |= _words(re.sub(r"[?&]\w+=(?!.*@)", " ", value)) - _words(public(value)) if "://" in value else set()
    # The punctuation after a word belongs to the sentence.
    word = r"""[^\s'"]*[^\s'":,.;)]"""
    return re.sub(word, lambda part: "***" if _words(shown := public(part[0])) & hidden else shown, message)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", f"{text} {unquote(text)}".lower()))
