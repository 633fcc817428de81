"""One exception for each status code of the C++ API, with the same message."""


class Error(Exception):
    """Every failure that RecKV reports."""


class InvalidArgumentError(Error, ValueError):
    """The options, files or request are wrong; retrying will not help."""


class ResourceExhaustedError(Error):
    """There is no room now; less work, or a later try, may fit."""


class UnavailableError(Error):
    """A disk, a device or the operating system failed."""
