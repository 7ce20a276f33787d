"""A measurement in a process that inherits no imports and no compiled programs."""

import json
import os
import subprocess
import sys
import tempfile
from typing import Any


def in_fresh_process(script: str, *arguments: Any) -> Any:
    """Run `script --child ARGUMENTS`, and return the JSON on its last line."""
    command = [sys.executable, script, "--child", json.dumps(arguments)]
    with tempfile.TemporaryDirectory() as empty_cache:
        environment = {**os.environ, "XDG_CACHE_HOME": empty_cache}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])
