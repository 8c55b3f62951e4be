"""Precompute's time and memory at ten times the images: python benchmarks/scaling.py [--images 2000]

The images are synthetic and the backbone is tiny, so that what is timed is everything but the model.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from processes import run

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from synthetic import save_class_folders
from tiny_clip import save_tiny_clip

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--images", type=int, default=2000)
fewest = parser.parse_args().images
with tempfile.TemporaryDirectory() as scratch:
    os.environ["CLIPVIZ_CACHE"] = str(Path(scratch, "cache"))
    backbones = [f"--backbone={save_tiny_clip(Path(scratch, f'model-{seed}'), seed)}" for seed in range(2)]
    for count in (fewest, 10 * fewest):
        command = [
            "-m",
            "clipviz",
            "precompute",
            save_class_folders(Path(scratch, str(count)), "abcdefghij", count // 10),
            *backbones,
        ]
        (first, peak), again = run(command), run(command)[0]
        print(f"{count:,} images: {first:.1f} s, peak {peak:.2f} GB; again {again:.1f} s")
