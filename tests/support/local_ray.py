"""Runs a script on a private Ray cluster on loopback: `local_ray.py SCRIPT ARGUMENT...`.

Each worker logs its batches to the file `batches` in the working directory. If a file `kill` exists
there, one worker is killed during its second batch.
"""

import os
import runpy
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

home_directory = tempfile.TemporaryDirectory()  # a short name, since it will hold sockets
# Without this file, Ray queries cloud metadata services, even with usage statistics disabled.
Path(home_directory.name, "ray_bootstrap_config.yaml").write_text("{}")
os.environ.pop("RAY_ADDRESS", None)
os.environ |= {
    "HOME": home_directory.name,
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes Ray bind to loopback, also on Linux
}

import ray.data  # noqa: E402

WORKING_DIRECTORY = Path.cwd()
original_map_batches = ray.data.Dataset.map_batches


def map_batches_with_log(dataset, worker_class, **options):
    class LoggingWorker(worker_class):
        batch_count = 0

        def __call__(self, batch):
            result = super().__call__(batch)
            self.batch_count += 1
            with (WORKING_DIRECTORY / "batches").open("a") as log:
                print(os.getpid(), len(batch), file=log)
            if self.batch_count == 2:
                with suppress(FileNotFoundError):
                    (WORKING_DIRECTORY / "kill").unlink()
                    os.kill(os.getpid(), signal.SIGKILL)
            return result

    return original_map_batches(dataset, LoggingWorker, **options)


ray.data.Dataset.map_batches = map_batches_with_log
# Otherwise the first worker to start might do all the work.
ray.data.DataContext.get_current().wait_for_min_actors_s = 300
sys.argv = sys.argv[1:]
with ray.init(
    "local",
    num_cpus=2,
    num_gpus=0,
    include_dashboard=False,
    object_store_memory=200 << 20,
    _temp_dir=home_directory.name,
):
    runpy.run_path(sys.argv[0], run_name="__main__")
