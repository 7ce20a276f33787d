"""Ray: its workers, and what travels to and from them.

Ray is optional, so other parts import this one only when a call asks for workers.
"""

from tpu_magic.backends.installed import importable
from tpu_magic.common.errors import TpuMagicError

if not importable("ray"):
    raise TpuMagicError(
        "Workers need Ray, which is not installed. Run `pip install 'tpu_magic[ray]'`."
    )
