"""The asyncio shell around the pure round: it carries out the round's actions, job after job.

A `Node` follows the ledger and builds a `JobDriver` for each of its jobs, which runs one
`RoundDriver` after another. Each is given the parts that it uses.
"""
