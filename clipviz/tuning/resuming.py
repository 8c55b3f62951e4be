"""A run's progress on disk, so that a cancelled or killed one goes on from where it was."""

import time
from contextlib import suppress

import numpy as np
import torch

from clipviz.errors import ClipvizError
from clipviz.store.bundles import read_bundle, to_bundle
from clipviz.store.files import write_atomically
from clipviz.store.workspace import Workspace
from clipviz.tuning.loop import State

_KIND = "unfinished run"
_SAVE_EVERY_SECONDS = 20


class Checkpoint:
    def __init__(self, workspace: Workspace, identity: str, checksum: str, state: State) -> None:
        self.file, self.state = workspace.checkpoint_file(f"{identity}-{checksum}"), state
        self.curves: list[dict[str, float]] = []
        self.features: list[np.ndarray] = []  # of the images that are scored so far
        self.seconds, self._saved_at = 0.0, time.monotonic()
        with suppress(ClipvizError), read_bundle(self.file, _KIND) as (header, arrays):  # if damaged, start again
            self.features = [arrays.pop("features")] if "features" in arrays else []
            self.curves, self.seconds = header["curves"], header["seconds"]
            state.load({name: torch.tensor(value) for name, value in arrays.items()}, len(self.curves))

    def save_now_and_then(self) -> None:
        if time.monotonic() - self._saved_at >= _SAVE_EVERY_SECONDS:
            arrays = {name: value.detach().cpu().numpy() for name, value in self.state.tensors().items()}
            arrays |= {"features": np.concatenate(self.features)} if self.features else {}
            write_atomically(self.file, to_bundle(_KIND, {"curves": self.curves, "seconds": self.seconds}, arrays))
            self._saved_at = time.monotonic()
