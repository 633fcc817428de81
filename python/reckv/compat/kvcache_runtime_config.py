"""Reads the file that KVCACHE_MANAGER_CONFIG_FILE names.

NVIDIA reads it line by line, whatever the indentation, so a YAML library would refuse good files.
"""

import os
import re
from pathlib import Path

_SETTING = re.compile(
    r"""\s* ([^\s\#:][^\#:]*?) \s* : \s* (?: "([^"]*)" | '([^']*)' | ([^\#]*?) ) \s* (?:\#.*)?""",
    re.VERBOSE,
)


def load_runtime_config_from_env(env_name: str = "KVCACHE_MANAGER_CONFIG_FILE") -> dict[str, str]:
    """Each `key: value` line, as text. Raises the built-in errors that NVIDIA's callers catch."""
    name = os.environ.get(env_name)
    if not name:
        raise RuntimeError(f"{env_name} is not set; set it to the path of a YAML file")
    if not Path(name).is_file():
        raise FileNotFoundError(f"{env_name} is {name}, which is not a file; correct the path")
    lines = map(_SETTING.fullmatch, Path(name).read_text("utf-8-sig").splitlines())
    return {line[1]: line[2] or line[3] or line[4] or "" for line in lines if line}
