"""Fonts for box labels. Pillow's default font has only ASCII, so fontconfig finds the others."""

import subprocess
import sys
from functools import cache

from PIL import ImageFont


def load_font(text: str, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    non_ascii = "".join(sorted({character for character in text if character > "~"}))
    file = _find_font_file(non_ascii) if non_ascii else ""
    return ImageFont.truetype(file, size) if file else ImageFont.load_default(size)


@cache
def _find_font_file(characters: str) -> str:
    charset = ":charset=20-7e " + " ".join(f"{ord(character):x}" for character in characters)
    try:
        # fc-match returns the closest font even if it lacks a character, and fc-list does not.
        file = subprocess.check_output(["fc-match", "-f", "%{file}", "sans" + charset], text=True)
        has_coverage = bool(subprocess.check_output(["fc-list", charset]))
    except (OSError, subprocess.CalledProcessError):
        file, has_coverage = "", False
    if not has_coverage:
        print(f"fontconfig has no font for {characters!r}; install one", file=sys.stderr)
    return file
