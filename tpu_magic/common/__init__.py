"""What every part needs: errors, notices, patches and argument checks."""
