"""What makes two scans the same run.

`fingerprint` names and digests each thing that a result depends on, and `resuming` compares those
digests with the stored runs. A `Recorder` adds what only running shows: the files that evaluations
read, and the values that they change. In doubt a new run starts. That costs time, and reusing a
stale trial costs the truth.
"""
