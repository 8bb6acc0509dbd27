"""Encodes test videos, and runs `nopad detect` on them."""

import json

import av
import numpy as np

from commands import run_nopad


def encode_video(
    file, images, codec="h264", options=None, configure=None, timestamps=None, has_audio=False
):
    """Encode RGB arrays or `av.VideoFrame`s at 10 frames per second, and return `file`.

    `configure` is called with the video stream. `timestamps` are in tenths of a second.
    """
    frames = [
        av.VideoFrame.from_ndarray(image) if isinstance(image, np.ndarray) else image
        for image in images
    ]
    # Matroska recovers from corruption at the next cluster, so a short file needs small clusters.
    muxer_options = {"cluster_time_limit": "499"} if file.suffix in (".mkv", ".webm") else {}
    with av.open(file, "w", options=muxer_options) as container:
        stream = container.add_stream(codec, 10, options or {})
        encoder = stream.codec_context
        encoder.width, encoder.height = frames[0].width, frames[0].height
        if configure:
            configure(stream)
        if has_audio:
            audio_stream = container.add_stream("aac", 8000, layout="mono")
            noise = np.random.default_rng(0).random((1, 800 * len(frames)), np.float32)
            audio = av.AudioFrame.from_ndarray(noise, "fltp", "mono")
            audio.sample_rate, audio.pts = 8000, 0
            container.mux(audio_stream.encode(audio) + audio_stream.encode())
        for pts, frame in zip(timestamps or range(len(frames)), frames, strict=True):
            frame.pts = pts
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file


def decode_video(file):
    """Return the time in seconds and the RGB array of each frame."""
    with av.open(file) as container:
        return [
            (frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)
        ]


def run_detect(output_directory, *arguments):
    """Return the completed process of `nopad detect`, and the entries of its JSON output."""
    result = run_nopad("detect", "--json", output_directory / "results.json", *arguments)
    return result, json.loads((output_directory / "results.json").read_text())
