"""One round, as a state machine with no network, disk or clock.

A node keeps what it knows of the round in a `RoundState`. `step(state, tick)` lists the actions
that should be under way, given those facts. The driver starts what is new on the list, cancels
what has left it, adds the results to the state and calls `step` again. Since the list follows from
the facts alone, a node that reloads its saved messages after a crash carries on where it was.

    context       what is fixed when the round opens, and the draws that follow from an assignment
    state         the messages and results that one node has
    step          the entry point; it chooses the phase by what the ledger has
    update_phase  train, commit to the update, enter the commitments; ends in the cut-off
    cutoff        which updates count, by the ledger's order of those entries
    close_phase   reveal, assign and test the updates, commit to the reports; ends in the close
    summed_phase  the same in a summed job, which first unmasks each group's sum
    panel_phase   the same where each panel inspects and tests only its own updates
    record_phase  reveal the reports, judge, average; ends in the record
    building      the average, which panels may share out
    delegation    when a panel's word counts, and when a site does its work instead
    phase         what they share: propose, endorse, submit with a quorum
    timeouts      how long to wait, and for whom
    validate      every check of a message, a close or a record; the auditor calls it too
    results       the tasks, the verdict and the record that follow from valid messages

Safety rests on the ledger, which takes one close and one record a round, and on witnesses, who
sign only what they have checked. Whose turn it is matters for progress alone: a second aggregator
that steps in too early wastes a message and can do no harm. So nodes need not agree on time.
"""
