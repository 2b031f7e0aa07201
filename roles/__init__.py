"""What a trainer, a tester and an aggregator do with data and models.

`worker` runs `trainer` and `tester` in a process of their own, with torch. The daemon runs
`aggregator`, without it. Users subclass `workload.Workload` and `adversary.Adversary`.
"""
