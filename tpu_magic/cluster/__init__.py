"""Ray: sessions, the placing of workers, a pool of them, and what travels to and from it."""
