"""Work in other processes: parallel trials, one model on many workers, and the follower."""
