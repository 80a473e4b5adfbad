"""Write down the speech in an audio file of any length, with Whisper.

The text goes to standard output, a line for each window of up to 30 seconds. The model needs
its tokenizer and generation_config.json beside its weights.

Channels are mixed to one, and the audio is cut into windows at quiet moments. Whisper counts as
unsure of a window when its tokens' mean log-probability is below -1. A window prints nothing if the
model is unsure or loops, and gives "no speech" a probability above 0.6.

A text that is unsure, or that zlib shrinks more than 2.4 times, is drawn again at up to five rising
temperatures, with fixed seeds. A retry replaces the text if it passes both checks and the model is
surer of it, or if the text is a loop: a repetition that never ends or is too long to have been
spoken.
"""

import argparse
from pathlib import Path

from mlx_commit import active_backend
from mlx_commit.cli import options, report
from mlx_commit.cli.terminal import note, printable

DEFAULT_MODEL = "openai/whisper-tiny"

_DOUBTS = {"unsure": "the model is unsure of it", "repetitive": "it repeats itself"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "audio", type=Path, help="WAV, FLAC or MP3; other formats need ffmpeg to be installed"
    )
    options.add_model_argument(parser, DEFAULT_MODEL)
    parser.add_argument(
        "--language", metavar="CODE", help="such as en or de (default: from the first speech)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    options.add_repetition_arguments(parser)


def run(args: argparse.Namespace) -> int:
    sampling = options.sampling_from(args)

    from mlx_commit.integrations.audio import read_audio
    from mlx_commit.integrations.whisper import Segment, load_whisper

    samples = read_audio(args.audio)
    whisper = load_whisper(args.model, trust_remote_code=args.trust_remote_code)
    segments: list[Segment] = []
    complete = False
    try:
        for segment in whisper.transcribe(
            samples, language=args.language, sampling=sampling, max_repeats=args.max_repeats
        ):
            segments.append(segment)
            if segment.text and not args.json:
                print(printable(segment.text), flush=True)
            if segment.stop_reason not in ("stop", "silence"):
                note(
                    f"-- words may be missing from {segment.start:.0f} s to {segment.end:.0f} s, "
                    f"which was stopped by {report.STOPS[segment.stop_reason]}"
                )
            elif segment.doubt:
                note(
                    f"-- check the text from {segment.start:.0f} s to {segment.end:.0f} s: "
                    f"it is the likeliest attempt, but {_DOUBTS[segment.doubt]}"
                )
        complete = True
    finally:
        # After an error or Ctrl-C, the finished windows are still worth having.
        text = " ".join(segment.text for segment in segments if segment.text)
        if args.json and (complete or segments):
            report.print_json(
                {
                    "text": text,
                    "model": args.model,
                    "backend": active_backend(),
                    "forward_passes": sum(segment.forward_passes for segment in segments),
                    "segments": [segment._asdict() for segment in segments],
                }
            )
    if not text:
        note("-- no speech was found")
    return 0
