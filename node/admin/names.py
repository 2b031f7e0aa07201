"""The names that sites may take."""

from fedjury.protocol.errors import FedjuryError


def check_name(name: str) -> None:
    """Raises FedjuryError."""
    if not (0 < len(name) <= 64 and name.isprintable() and name == name.strip()):
        raise FedjuryError(
            f"{name[:80]!r} cannot be a site's name; give --name 1 to 64 printable characters, "
            "with no space at either end"
        )
