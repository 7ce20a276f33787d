"""What makes two scans the same run.

One `Walker` digests values, under two sets of rules: `fingerprint` gives the key of a parameter's
value, and `run_rules` the parts of a run's identity. Stored runs hold both, so neither digest may
ever change. To see more, add an optional part, as `survey` does for grain.
"""
