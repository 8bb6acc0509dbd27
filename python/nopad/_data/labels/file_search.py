"""Finds label files, and the image files that they refer to."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePath, PurePosixPath
from urllib.parse import unquote

from nopad import _C

SAMPLES_FILE_NAME = "samples.jpg"  # the preview of training samples that `nopad train` writes
_OUTPUT_IMAGE_NAME = re.compile(rf"{SAMPLES_FILE_NAME}|.*\.(boxes|crop\d+)(-\d+)?\.jpg")


def has_image_extension(path: PurePath) -> bool:
    return _C.has_common_image_extension(path) or _C.has_rare_image_extension(path)


def list_files(root: Path, suffix: str = "", excluded: Iterable[Path] = ()) -> list[Path]:
    """List the files under `root` recursively, except hidden ones and `excluded` directories."""
    skipped = {directory.resolve() for directory in excluded} - {root.resolve()}
    files = _C.list_files(root, lambda directory: Path(directory).resolve() not in skipped)
    return sorted(file for file in files if file.name.lower().endswith(suffix))


def parse_portable_path(text: str) -> PurePosixPath:
    """Parse a path from a label file, which may be a Windows path or a Label Studio URL."""
    return PurePosixPath(_C.parse_portable_path(_encode_path(text)).decode(errors="surrogatepass"))


def _encode_path(path: str | PurePath) -> bytes:
    return str(path).encode(errors="surrogatepass")


class ImageDirectory:
    def __init__(self, path: Path, excluded: tuple[Path, ...]) -> None:
        self.path, self._excluded = path, excluded

    @cached_property
    def _all_images(self) -> list[Path]:
        # Exclude images that nopad wrote during training, or for --draw or --crops.
        return [
            file
            for file in list_files(self.path, excluded=self._excluded)
            if has_image_extension(file)
            and not (_OUTPUT_IMAGE_NAME.fullmatch(file.name) and _C.has_nopad_marker(file))
        ]

    @cached_property
    def files(self) -> list[Path]:
        """The JPEG, PNG and similar images. Rare formats (PNM, HEIF, ...) need a label to count."""
        return list(filter(_C.has_common_image_extension, self._all_images))

    @cached_property
    def files_by_stem(self) -> dict[Path, list[Path]]:
        """The images by relative path without extension. Common formats override rare formats."""
        images = defaultdict(list)
        for file in self._all_images:
            images[file.relative_to(self.path).with_suffix("")].append(file)
        return {
            stem: list(filter(_C.has_common_image_extension, files)) or files
            for stem, files in images.items()
        }

    @cached_property
    def _files_by_name(self) -> dict[str, list[Path]]:
        images = defaultdict(list)
        for file in self._all_images:
            images[file.name.casefold()].append(file)
        return dict(images)

    @cached_property
    def _directory_names(self) -> set[str]:
        """The names of this directory's siblings, and of the directories that contain images."""
        siblings = self.path.resolve().parent.glob("*/")
        parents = {file.parent for file in self._all_images}
        return {directory.name for directory in (*siblings, *parents)}

    def find_candidates(self, name: str) -> list[Path]:
        """Return the images that best match `name`, which is a path from another machine.

        File names can repeat across splits. So for `name` "val/1.jpg", if a directory "val" exists
        locally, only images under a directory named "val" are candidates.
        """
        for path in (parse_portable_path(name), parse_portable_path(unquote(name))):
            files = self._files_by_name.get(path.name.casefold(), [])
            parent = path.parent.name
            if parent and (parent in self._directory_names or (self.path / parent).is_dir()):
                files = [file for file in files if parent in file.absolute().parts]
            if files:
                suffix_lengths = {
                    file: _C.count_common_suffix(_encode_path(file), _encode_path(path))
                    for file in files
                }
                max_length = max(suffix_lengths.values())
                return [file for file in files if suffix_lengths[file] == max_length]
        return []
