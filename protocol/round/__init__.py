"""One round, with no network, disk or clock.

A node keeps what it knows in a `RoundState`. `wants(state, now)` lists all that the node
should be doing, given those facts. Whoever drives it starts what is new on the list, stops what
has left it, puts the results on the state and asks again. Since the list follows from the facts
alone, a node that reloads its saved messages after a crash carries on where it was.

Safety rests on the ledger, which takes one close and one record a round, and on witnesses, who
sign only what they have checked. Whose turn it is matters for progress alone: a second aggregator
that steps in too early wastes a message and can do no harm. So nodes need not agree on time.
"""
