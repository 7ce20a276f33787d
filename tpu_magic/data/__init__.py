"""Rows: one table, streams, batches and windows."""
