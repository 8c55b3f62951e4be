"""Write clipviz/tuning/nouns.txt from Debian's wordnet-base: python scripts/make_nouns.py"""

import re
from pathlib import Path

DATA = Path("/usr/share/wordnet/data.noun")
TARGET = Path(__file__).parents[1] / "clipviz" / "tuning" / "nouns.txt"
# WordNet 3.0's usage domains "disparagement", "ethnic slur" and "obscenity", and glosses that say as much.
OFFENSIVE = re.compile(
    r";u (06717170|06718862|07124340) n"
    r"|\|.*\b(ethnic slur|(offensive|obscene|vulgar|derogatory|disparaging|insulting) (term|name|word|slang)s?)\b"
)


def make_nouns() -> None:
    notice, first_names, excluded = [], set(), set()
    for line in DATA.read_text(encoding="utf-8").splitlines():
        if line.startswith(" "):
            notice.append(re.sub(r"^ +\d+", "#", line).rstrip())
            continue
        fields = line.split()
        names = [name.lower().replace("_", " ") for name in fields[4 : 4 + 2 * int(fields[3], 16) : 2]]
        first_names.add(names[0])
        if OFFENSIVE.search(line):
            excluded.update(names)
    TARGET.write_text("\n".join([*notice, *sorted(first_names - excluded)]) + "\n", encoding="utf-8")


if __name__ == "__main__":
    make_nouns()
