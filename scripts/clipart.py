"""Cut the demo's images from the Open Clip Art Library (public domain), as packaged in Debian's openclipart-png."""

import hashlib
import random
import re
import shutil
import struct
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter, ImageOps

FOLDERS = {
    "bird": ["animals/birds/**"],
    "bug": ["animals/bugs/**"],
    "clothing": ["people/clothing", "people/clothing/hats"],
    "computer hardware": ["computer/hardware"],
    "dessert": ["food/desserts"],
    "drink": ["food/beverages/**"],
    "flag": ["signs_and_symbols/flags/africa"],
    "fruit": ["food/fruit"],
    "house": ["buildings/homes"],
    "mammal": ["animals/mammals/**"],
    "map or geography": ["geography"],
    "music": ["recreation/music"],
    "office supplies": ["office"],
    "plant": ["plants/**"],
    "playing card": ["recreation/games/cards/ornamental"],
    "road sign": ["transportation/roadsigns"],
    "smiley": ["people/smilies"],
    "sport": ["recreation/sports"],
    "tool": ["tools"],
    "vehicle": ["transportation/vehicles/**"],
    "weather": ["signs_and_symbols/weather"],
}
EXCLUDED = Path(__file__).with_name("clipart_excluded.txt")
SIZE = 224
MARGIN = 8
MAX_PIXELS = 20_000_000  # Five files have over 160 million; the next largest has 2.25 million.
PAPER = 250  # Grey levels from here up count as background.

SEED = 1  # Groups stay within a class; this seed also puts bird's and fruit's roast turkeys both in test.
SHARES = {"train": 0.4, "val": 0.1, "test": 0.5}
VARIANT_WORD = r"|\d\d|bw|colou?r|black|outline|shaded|red|green|blue|yellow"
SAME_SHAPE = 0.7
# Unrelated drawings in these classes share a frame, so shape would lump them together.
TEMPLATED = {"flag", "playing card", "road sign"}
# Variants that neither the stem nor the shape links, found by a model on contact sheets. Each matches a name's start.
FAMILIES = [
    "45_rpm", "(8|9)ball_form", "apple_(bitten|with_worm)", "banana(s_nicu|$)", r"bee\d", "(blue_)?va[cv]uum",
    "brazil", "canaria", "cestino", "cloudy|w_cloud|rain$|storm|snowstorm", "computer$|gnome-fs-client",
    "computer(1|2)$|keyboard$", "cone", "crossroads|curve_ahead|cycle_route", "earth_globe|northern_hemi", "eclipse",
    "(football|handball)_ball", "home(9|12)$", "joystick_b", "(lemon|lime)_(simple|whole)",
    "lightly_decorated|simple_evergreen|christmas_tree_01", "lock_-_open|padlock_aj", "mailbox", "note_with",
    "paint_roller_(ban|bor|ger|wal)", r"paper(face|_)?\d", "parchment_paper_p", "pinkhome", "romania", "ruota_dentata",
    "smiley0|base$", "smiley1", "spain_(prov|states)", "spain_pen|spanish_reg|rios_de", "svg_globe|pseudo_globe",
    "teacup", "workstation",
    "(lemon|lime|orange)_wedge",
]  # fmt: skip


@dataclass
class Drawing:
    path: Path  # Relative to the source folder.
    label: str
    image: Image.Image


def render(path: Path) -> Image.Image | None:
    """The drawing centred on a white square, or None if the file is huge or blank."""
    # Read the size from the PNG header: Pillow refuses even to open the largest file.
    with path.open("rb") as file:
        width, height = struct.unpack(">16xII", file.read(24))
    if width * height > MAX_PIXELS:
        return None
    with Image.open(path) as source:
        image = Image.alpha_composite(Image.new("RGBA", source.size, "white"), source.convert("RGBA")).convert("RGB")
    box = image.point(lambda level: 255 * (level < PAPER)).getbbox()
    if box is None:
        return None
    inner = ImageOps.contain(image.crop(box), (SIZE - 2 * MARGIN,) * 2, Image.Resampling.LANCZOS)
    square = Image.new("RGB", (SIZE, SIZE), "white")
    square.paste(inner, ((SIZE - inner.width) // 2, (SIZE - inner.height) // 2))
    return square


def load(source: Path) -> list[Drawing]:
    """Every usable drawing, once."""
    lines = EXCLUDED.read_text(encoding="utf-8").splitlines()
    excluded = {Path(line.split()[0]) for line in lines if line and not line.startswith("#")}
    copies: dict[bytes, list[Drawing]] = defaultdict(list)
    for label, folders in FOLDERS.items():
        paths = sorted(path for folder in folders for path in source.glob(f"{folder}/*.png"))
        if not paths:
            raise FileNotFoundError(f"No {label} drawings under {source}. Install Debian's openclipart-png.")
        for path in paths:
            if image := render(path):
                copies[hashlib.sha256(image.tobytes()).digest()].append(Drawing(path.relative_to(source), label, image))
    # Copies share a fate: a drawing filed under two classes has no one label, and an excluded one has other names.
    return [
        same[0]
        for same in copies.values()
        if len({copy.label for copy in same}) == 1 and not any(copy.path in excluded for copy in same)
    ]


def stem(drawing: Drawing) -> str:
    """The part of a file's name that its variants share."""
    name = drawing.path.stem.lower()
    if drawing.label == "playing card":  # One deck: the four suits of a rank are its colour variants.
        return "joker" if "_jk_" in name else "rank " + name.rpartition("_")[2]
    for family in FAMILIES:
        if re.match(family, name):
            return family
    return " ".join(word for word in re.split(r"[-_]+", name) if not re.fullmatch(VARIANT_WORD, word))


def shape(image: Image.Image) -> np.ndarray:
    """A unit vector of where the edges are, which recolouring or unfilling a drawing barely changes."""
    edges = image.filter(ImageFilter.FIND_EDGES).convert("L").point(lambda level: 255 * (level > 16))
    inside = ImageOps.crop(edges, 2)  # The filter leaves the outermost pixels white.
    fine, coarse = (
        np.asarray(inside.filter(ImageFilter.GaussianBlur(radius)).reduce(4), dtype=float).ravel() for radius in (2, 8)
    )
    lines = fine - coarse  # Otherwise any two busy drawings would match.
    return lines / np.linalg.norm(lines)


def group_variants(drawings: list[Drawing]) -> list[list[Drawing]]:
    """Group one class's drawings, linking any two that share a stem or a shape."""
    stems = np.array([stem(drawing) for drawing in drawings])
    linked = stems[:, None] == stems
    if drawings[0].label not in TEMPLATED:
        shapes = np.stack([shape(drawing.image) for drawing in drawings])
        linked |= shapes @ shapes.T > SAME_SHAPE
    ids = np.arange(len(drawings))
    for first, second in np.argwhere(linked):
        ids[ids == ids[second]] = ids[first]
    return [[drawings[index] for index in np.flatnonzero(ids == group)] for group in dict.fromkeys(ids)]


def split(groups: list[list[Drawing]]) -> dict[str, list[Drawing]]:
    """Deal one class's groups, whole, each to the split that is furthest short of its share."""
    total = sum(map(len, groups))
    rng = random.Random(f"{SEED} {groups[0][0].label}")
    parts: dict[str, list[Drawing]] = {name: [] for name in SHARES}
    # Large groups go first, largest first, so that the small ones can even out the shares.
    for group in sorted(groups, key=lambda group: (-len(group) if len(group) > total / 10 else 0, rng.random())):
        parts[max(SHARES, key=lambda name: SHARES[name] * total - len(parts[name]))] += group
    return parts


def write_images(source: Path, target: Path) -> None:
    """Write target/{train,val,test}/<class>/<file>.png from the package's png folder, replacing those three folders."""
    drawings = load(source)
    for name in SHARES:
        if (target / name).exists():  # A leftover file could put one drawing in two splits.
            shutil.rmtree(target / name)
    for label in FOLDERS:
        groups = group_variants([drawing for drawing in drawings if drawing.label == label])
        for name, part in split(groups).items():
            folder = target / name / label
            folder.mkdir(parents=True)
            for drawing in part:
                # Names repeat across a class's subfolders.
                drawing.image.save(folder / f"{drawing.path.parent.name}-{drawing.path.name}")
