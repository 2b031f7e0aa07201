"""Checking a job from the ledger and its stored evidence, and tracing a model to its origins.

The ledger's signed blocks are the only root of trust. They name each key by its fingerprint, each
message by its id and each model by its hash, so a store is only a place to look for them.
"""
