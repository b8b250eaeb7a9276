"""The parts of an address that may be stored or printed. Any part that is not known to be safe may be a secret."""

import hashlib
import os
import re
from typing import Any
from urllib.parse import unquote

_HOST = r"(\[[\da-fA-F:.]+\]|[\w.-]*)(:\d+)?"
# Such a server may take a key as any part of the path, where a bucket or a database has only names.
_WEB_ADDRESS = r"(?is)((?:.*[^\w+])?(?:https?|s?ftps?|wss?|(?:web)?davs?|tcp|tls|gateway)://[^/?]*)([^?]*)(.*)"
_SAFE_PATHS = ("", "/", "/api")
_HIDDEN_PATH = "/***/"
_FILE_TYPES = r"csv|tsv|txt|dat|jsonl?|ndjson|parquet|pq|xls[xmb]?|ods|zip|gz|bz2|xz|zst|tar|tgz|7z|rar"
_DATE = r"(?<![^\W_])20\d\d-[01]\d-[0-3]\d(?![^\W_])"
_OBJECT_STORES = r"s3a?|gc?s|az|abfss?|hf"
# Before the @ these schemes have a container or a user's name, where others may have a token.
_WITH_NAMES = r"az|abfss?|(postgres(ql)?|mysql|mariadb|mssql|oracle)(\+\w+)?"
_SAFE_QUERY = r"\?((format|download|raw|sslmode|driver|charset|connect_timeout|application_name)=[\w.+-]*(&|$))+"
_SECRET_VARIABLE = r"SECRET|PASSW|TOKEN|KEY|CREDENTIAL|CONNECTION_STRING|AUTH_STRING"
# Hiding a shorter variable would only garble a message.
_SHORTEST_SECRET = 4


def public(address: str, *, answered: bool = False) -> str:
    """Return what may be stored or printed of an address: that of `server_link`, less the path of a web address.

    In place of that path come any date in it, a short hash that tells it from others, and the file's type, as in
    https://host/***/2024-03-01-3fa9c1.csv.
    """
    shown = server_link(address, answered=answered)
    web_address = re.fullmatch(_WEB_ADDRESS, shown)
    if web_address is None:
        return shown
    server, path, query = web_address.groups()
    if path in _SAFE_PATHS or path.startswith(_HIDDEN_PATH):
        return shown
    last_date = re.findall(_DATE, path)[-1:]
    tag = hashlib.sha256(path.encode(errors="replace")).hexdigest()[:6]
    return f"{server}{_HIDDEN_PATH}{'-'.join([*last_date, tag])}{file_type(path)}{query}"


def has_hidden_path(address: str) -> bool:
    """Whether this is what `public` has left of a web address, and so names no file."""
    return _HIDDEN_PATH in address


def file_type(address: str) -> str:
    """Return the ending that says how a table is stored, such as .csv.gz, or an empty string."""
    return re.findall(rf"(?i)(?:\.(?:{_FILE_TYPES}))*$", address)[0]


def public_scheduler(dask: str) -> str:
    """Return what may be stored of the value of --dask, which is "local" or an address that may lack its scheme."""
    if "://" in dask:
        return public(dask)
    return public(f"tcp://{dask}").removeprefix("tcp://")


def server_link(address: str, *, answered: bool = False) -> str:
    """Return the scheme, host, port and path of a URL, and any of its user and query that are known to be safe.

    This is for MLflow's and Prefect's servers, whose links need their path. Any other address goes through `public`.
    An @ after the host may end a password that holds a /, ? or #, unless the host has `answered` to this URL.
    """
    if not (parts := re.fullmatch(r"(?s)(.*?)://(?:([^/?#]*)@)?([^/?#]*)(.*)", address)):
        return address
    scheme, user, host, rest = parts.groups("")
    in_store = re.fullmatch(_OBJECT_STORES, scheme.lower()) and ":" not in user + host
    if "@" in rest and (user or host) and not (in_store or answered):
        before, _, after = rest.rpartition("@")
        if re.search("[?#;]", before):
            return f"{scheme}://***"
        return f"{scheme}://***@" + server_link(f"://{after}").removeprefix("://")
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
    # The longest come first, since one secret may be a part of another.
    for variable, value in sorted(os.environ.items(), key=lambda pair: -len(pair[1])):
        if re.search(_SECRET_VARIABLE, variable.upper()) and len(value) >= _SHORTEST_SECRET:
            message = message.replace(value, "***")

    hidden = _words_left_out(address, public(address))
    for value in os.environ.values():
        # These are servers and proxies, whose paths have such everyday words as "mlflow".
        hidden |= _words_left_out(value, server_link(value))

    def cleaned(word: re.Match[str]) -> str:
        shown = public(word[0])
        return "***" if _words(shown) & hidden else shown

    # The punctuation after a word belongs to the sentence.
    return re.sub(r"""[^\s'"]*[^\s'":,.;)]""", cleaned, message)


def _words_left_out(address: str, shown: str) -> set[str]:
    """A client that misreads a URL quotes any piece of it, so each word counts, but for the names of parameters."""
    if "://" not in address:
        return set()
    return _words(re.sub(r"[?&]\w+=(?!.*@)", " ", address)) - _words(shown)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", f"{text} {unquote(text)}".lower()))
