"""Going on inside an evaluation, after a kill."""
