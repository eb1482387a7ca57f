"""Run Prefect tasks on spot VMs: checkpointed, with fallback to on-demand, and nothing left running."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prefect_spot import checkpoint, testing
    from prefect_spot.errors import SpotError
    from prefect_spot.pool import Pool
    from prefect_spot.progress.call import current_node, on_notice
    from prefect_spot.progress.loop import resumable
    from prefect_spot.requirements import needs
    from prefect_spot.runner.task_runner import SpotTaskRunner

__all__ = [
    "Pool",
    "SpotError",
    "SpotTaskRunner",
    "checkpoint",
    "current_node",
    "needs",
    "on_notice",
    "resumable",
    "testing",
]

# Names load on first use, so that the node program and the command line start without Prefect.
_MODULES = {
    "Pool": "pool",
    "SpotError": "errors",
    "SpotTaskRunner": "runner.task_runner",
    "current_node": "progress.call",
    "needs": "requirements",
    "on_notice": "progress.call",
    "resumable": "progress.loop",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        if name in __all__:
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
