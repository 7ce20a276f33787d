"""Which trials run, on which rows, and which of them wins."""
