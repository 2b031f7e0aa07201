"""Shared by the tests that run federations."""

from dataclasses import replace

from fedjury.node.harness import DIGITS

QUICK = DIGITS | {"hidden": [32], "epochs": 2}


def altered(sites, number, **changes):
    return [replace(site, **changes) if n == number else site for n, site in enumerate(sites)]


def phase(federation, site, job):
    """The round that a site is in, and its phase."""
    states = [state for state in federation.status(site).jobs if state.id == job.id]
    return (states[0].rounds_done + 1, states[0].phase) if states else (0, "")
