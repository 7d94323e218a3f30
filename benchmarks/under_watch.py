"""Records a `Run` as `watch` would: our loop is then a stranger's, and tells the recorder nothing."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dsrepro import Record, Run
from dsrepro.experiments.runs import train_separately
from dsrepro.launch.command import start_folder
from forked import ORDER, write_manifest


def arming(start: str, order: dict[str, Any]) -> Any:
    """This hook does in a rank what `sitecustomize` does in a watched command."""

    def watch_from_outside(training: Any) -> Iterator[None]:
        from pathlib import Path

        from dsrepro.worker import failure
        from dsrepro.worker.watching import on_deepspeed, on_files, on_torch, watcher

        # Of a run that is interrupted, the processes that resume it are watched.
        has_run_before = Path(start, f"first process of rank {training.rank}")
        if training.job.resume_at and not has_run_before.exists():
            has_run_before.touch()
        else:
            watching = watcher.Watcher(Path(start), order)  # type: ignore[arg-type]
            on_torch.tap(watching)
            files = on_files.FileTaps(watching)
            files.tap_torch()
            if training.job.uses_deepspeed:
                on_deepspeed.tap(watching)
                files.tap_deepspeed()
            # Our loop catches the errors that would reach a script's `sys.excepthook`.
            describe = failure.describe

            def report_too(error: BaseException, rank: int) -> Any:
                watching.report(error)
                return describe(error, rank)

            failure.describe = report_too
        yield

    return watch_from_outside


def record_runs(runs: Mapping[Path, Run]) -> dict[Path, Record]:
    """Each run is recorded into its folder."""
    with ExitStack() as folders:
        starts = {folder: folders.enter_context(start_folder(folder, ORDER)) for folder in runs}
        armed = {
            folder: run.but(
                hooks=[arming(str(starts[folder]), dict(ORDER)), *run.hooks], replay=0, reference_hooks=[]
            )
            for folder, run in runs.items()
        }
        records = train_separately(armed)
        for folder, record in records.items():
            write_manifest(starts[folder], exit_code=0 if record.finished else 1)
    return records
