"""Time images-to-predictions in clipviz and in clip-benchmark, in alternating fresh processes. Run on an idle machine.

pip install --no-deps clip-benchmark
python benchmarks/precompute.py CLASS_FOLDERS --images 120

The peer runs with its defaults (autocast) and with autocast off, which is also the reference for fidelity.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import clipviz
from clipviz.analysis.normalization import lengths, unit
from clipviz.data.folders import read_class_folders
from clipviz.data.prompts import DEFAULT_TEMPLATE

PEER = Path(__file__).with_name("peer_zero_shot.py")
BACKBONES = ["ViT-B-32", "RN50", "ViT-B-16", "ViT-L-14"]


def copy_images(source, target, count):
    found = read_class_folders(source)
    for number, row in enumerate(found.samples.sample(count, random_state=0).itertuples()):
        folder = target / found.classes[row.class_id].replace("_", " ")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(source / row.path, folder / f"{number:06}{Path(row.path).suffix}")


def run(*commands):
    """Seconds for all the commands, and the peak memory of the largest process in GB."""
    started, peak = time.perf_counter(), 0
    for command in commands:
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen([sys.executable, *command], stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                log.seek(0)
                sys.exit(log.read().decode())
        peak = max(peak, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
    return time.perf_counter() - started, peak / 1e9


def print_fidelity(name, backbone, ours, reference):
    cells = []
    for side in ("images", "texts"):
        got, expected = ours[f"{backbone} {side}"], reference[f"{backbone} {side}"]
        cosine, norm = (unit(got) * unit(expected)).sum(axis=1).min(), abs(lengths(got) / lengths(expected) - 1).max()
        cells.append(f"{side}: lowest cosine {cosine:.6f}, norm off by {norm:.3%}")
    agreement = (ours[f"{backbone} guesses"] == reference[f"{backbone} guesses"]).mean()
    print(f"{name:14} {backbone:9} {'; '.join(cells)}; top-1 agreement {agreement:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("--images", type=int, default=120)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--backbone", action="append")
    parser.add_argument("--peer", action="append", choices=["autocast", "fp32"])
    options = parser.parse_args()
    backbones, peers = options.backbone or BACKBONES, options.peer or ["autocast", "fp32"]

    with tempfile.TemporaryDirectory() as scratch:
        images, cache = Path(scratch, "images"), Path(scratch, "cache")
        copy_images(options.source, images, options.images)
        os.environ["CLIPVIZ_CACHE"] = str(cache)
        precompute = [
            "-m",
            "clipviz",
            "precompute",
            images,
            "--test-fraction=1",
            *(f"--backbone={b}" for b in backbones),
        ]
        contestants = {"clipviz": [precompute, ["-m", "clipviz", "report", "images", "--normalization=L2"]]}
        for peer in peers:
            contestants[f"peer {peer}"] = [[PEER, images, Path(scratch, peer), peer, DEFAULT_TEMPLATE, *backbones]]
        runs = {name: [] for name in contestants}
        for _ in range(options.rounds):
            shutil.rmtree(cache, ignore_errors=True)
            for name, commands in contestants.items():
                runs[name].append(run(*commands))
                print(f"{name:14} {runs[name][-1][0]:7.1f} s, peak {runs[name][-1][1]:.2f} GB", flush=True)
        print(f"clipviz again, with nothing new: {run(precompute)[0]:.1f} s")
        medians = {name: statistics.median(seconds for seconds, _ in results) for name, results in runs.items()}
        for peer in peers:
            print(f"clipviz is {medians[f'peer {peer}'] / medians['clipviz']:.2f}x as fast as the peer with {peer}")

        if "fp32" in peers:
            study, reference = clipviz.open("images"), np.load(Path(scratch, "fp32.npz"))
            for backbone in backbones:
                ours = {
                    f"{backbone} images": study.image_features(backbone),
                    f"{backbone} texts": study.text_features(backbone)[:, 0],
                    f"{backbone} guesses": study.predictions(backbone).predicted,
                }
                print_fidelity(f"clipviz {study.records[backbone].precision}", backbone, ours, reference)
                if "autocast" in peers:
                    print_fidelity("peer autocast", backbone, np.load(Path(scratch, "autocast.npz")), reference)


if __name__ == "__main__":
    main()
