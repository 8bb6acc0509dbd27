"""The flags that override a model's input normalization and channel order."""

import argparse
from fractions import Fraction

INPUT_OPTIONS = ("mean", "std", "channel_order")


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    for name in ("mean", "std"):
        parser.add_argument(
            f"--{name}",
            type=_parse_number,
            nargs="+",
            metavar="X",
            help="pixels in [0, 1] are normalized as (pixel - mean) / std; one number, or "
            "one for each channel (default: the model's)",
        )
    parser.add_argument(
        "--channel-order",
        choices=("rgb", "bgr"),
        help="the channel order of the network's input, --mean and --std (default: the model's)",
    )


def _parse_number(text: str) -> float:
    try:
        return float(Fraction(text))
    except (ValueError, ArithmeticError):
        message = f"must be a number, or a fraction such as 1/255, got {text}"
        raise argparse.ArgumentTypeError(message) from None
