"""A worker's configuration. Apart from the worker, so that the daemon needs no torch."""

from fedjury.protocol.codec import Value


class WorkerConfig(Value, frozen=True, kw_only=True):
    member: str
    models: str
    """The folder of the ModelStore."""
    state: str
    """A private folder for data versions and site-local tensors."""
    data: dict[str, str]
    """Paths, by alias."""
    salt: bytes
    """Secret and lasting: data versions cannot be proved without it."""
    workloads: dict[str, str] = {}
    """Each "file.py:Class" or "module:Class", by name."""
    threads: int = 0
    """For torch; 0 leaves its default."""
    device: str = "auto"
    durable: bool = True
    min_patients: int = 1
    """The fewest behind an exact figure."""
