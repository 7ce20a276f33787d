"""What makes two scans the same run."""
