"""Running evaluations: alone, together, or on Ray workers."""
