"""What the library does under IPython. It is loaded only there."""

from typing import Any

from parallel_device._notebook import cells, reloading, tracebacks
from pdev_core.runtime.caller import watching


def install(shell: Any) -> None:
    shell.events.register("pre_execute", lambda: reloading.follow_autoreload(shell))
    shell.events.register("post_run_cell", cells.settle)
    reloading.follow_autoreload(shell)
    if not watching.is_echoing():
        tracebacks.hide_library_frames(shell)
