"""Put the fused ops under mlx-lm's and mlx-vlm's own generation.

Each file that hooks a host lists its hooks at the end. To support a new release, run
``tests/integrations``. Most hooks are checked by a trial. Where one has a fingerprint that no
longer matches, read the change, and record the new ``fingerprint(function)``.
"""

from mlx_commit.integrations.patching.patcher import HostChangedError, Patch, patch, unpatch

__all__ = ["HostChangedError", "Patch", "patch", "unpatch"]
