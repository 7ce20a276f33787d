"""What evaluations share, and how each is kept from the changes of another."""
