"""Train a detector on labeled images."""

import argparse

from nopad._training.api import train
from nopad._training.options import TrainOptions

add_flags = TrainOptions.add_flags


def run(flags: argparse.Namespace) -> int:
    train(**{name: value for name, value in vars(flags).items() if name != "run"})
    return 0
