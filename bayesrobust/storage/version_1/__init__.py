"""Migration from format 1, whose files hold neither a complete spec nor the diagnostics.

The missing information was fixed in the code of release 0.1.0. This package keeps that release's
constants, rules and messages, separately from the current defaults. They must never change.
"""

from bayesrobust.storage.version_1.migration import (
    build_result,
    mask_dropped_limits,
    migrate_state,
    read_settings,
)

__all__ = ["build_result", "mask_dropped_limits", "migrate_state", "read_settings"]
