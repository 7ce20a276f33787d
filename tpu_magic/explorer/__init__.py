"""The view of a scan: live in a notebook, a progress bar in a terminal, or one HTML file.

It takes tables and knows no scan. Importing it imports no widget library and no scikit-learn.
"""

from tpu_magic.explorer.board import Advice, Finalists, Finding, Heading, Progress, Row
from tpu_magic.explorer.explorer import Explorer

__all__ = ["Advice", "Explorer", "Finalists", "Finding", "Heading", "Progress", "Row"]
