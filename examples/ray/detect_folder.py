"""Runs a detector on all images under a directory on a Ray cluster, and writes Parquet files."""

import argparse
import os
from pathlib import Path

import pyarrow as pa
import ray

import nopad

DETECTION_COLUMNS = {"boxes": pa.list_(pa.float32()), "scores": pa.float32(), "labels": pa.int64()}
TEXT_COLUMNS = {"file": pa.string(), "error": pa.string(), "names": pa.list_(pa.string())}
SCHEMA = pa.schema(
    TEXT_COLUMNS | {key: pa.list_(dtype) for key, dtype in DETECTION_COLUMNS.items()}
)


class Worker:
    def __init__(self, directory: Path, model: Path | None, threads: int) -> None:
        directory.stat()  # fail once if it is not mounted, instead of once per image
        self.detector = nopad.Detector(model, threads=threads, compact_masks=True)

    def __call__(self, batch: pa.Table) -> pa.Table:
        return pa.Table.from_pylist(self.detect_files(batch["item"].to_pylist()), SCHEMA)

    def detect_files(self, files: list[bytes]) -> list[dict[str, object]]:
        try:
            results = self.detector(map(os.fsdecode, files))
        except ValueError as error:
            if len(files) > 1:  # retry one by one, to isolate the unreadable files
                return [row for file in files for row in self.detect_files([file])]
            reason = os.fsencode(str(error)).decode(errors="replace")
            return [{"file": files[0].decode(errors="replace"), "error": reason}]
        names = self.detector.class_names
        return [
            {"file": file.decode(errors="replace"), "names": [names[i] for i in result["labels"]]}
            | {key: result[key].tolist() for key in DETECTION_COLUMNS}
            for file, result in zip(files, results, strict=True)
        ]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=os.path.abspath, help="readable from every node")
parser.add_argument(
    "output", type=os.path.abspath, help="a new directory, writable from every node"
)
parser.add_argument("--model", type=os.path.abspath, help="a file (default: a person detector)")
parser.add_argument("--workers", type=int, default=2, help="each has one Detector")
parser.add_argument("--threads", type=int, default=1, help="for each worker")
args = parser.parse_args()
directory, pool = Path(args.directory), ray.data.ActorPoolStrategy(size=args.workers)
files = list(map(bytes, nopad.find_images(directory, recursive=True)))  # a name need not be UTF-8
block_count = max(4 * args.workers, len(files) // 1000)  # Ray retries a failed worker's block
ray.data.from_items(files, override_num_blocks=block_count).map_batches(
    Worker, fn_constructor_args=(directory, args.model, args.threads), compute=pool,
    num_cpus=args.threads, batch_size=8, batch_format="pyarrow",
).write_parquet(args.output, mode="error", ray_remote_args={"num_cpus": 0})  # fmt: skip
