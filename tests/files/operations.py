"""Do seeded random things to files, and print what each gave. Its output must be the same with and without Hostler."""

import glob
import os
import random
import shutil
import sys
from pathlib import Path

NAMES = ["a.txt", "b.txt", "data", "data/c.txt", "out", "out/d.txt", "out/e", "out/e/f.txt", "link", "../near/g.txt"]


def write(path, mode, text):
    with open(path, mode) as file:
        file.write(text)


def tree(top):
    found = [os.path.join(folder, name) for folder, inner, names in os.walk(top) for name in (*inner, *names)]
    return sorted((path, os.path.isfile(path) and Path(path).read_text()) for path in found if "runs" not in path)


def act(chance):
    path, other, text = chance.choice(NAMES), chance.choice(NAMES), str(chance.random())
    actions = {
        "read": lambda: Path(path).read_text(),
        "write": lambda: write(path, "w", text),
        "update": lambda: write(path, "r+", "!"),
        "create": lambda: write(path, "x", text),
        "look": lambda: (os.path.exists(path), os.path.isdir(path), os.path.islink(path)),
        "list": lambda: sorted(os.listdir(path)),
        "glob": lambda: sorted(glob.glob("*/*.txt")),
        "mkdir": lambda: os.mkdir(path),
        "makedirs": lambda: os.makedirs(path, exist_ok=True),
        "remove": lambda: os.remove(path),
        "rmdir": lambda: os.rmdir(path),
        "rmtree": lambda: shutil.rmtree(path),
        "rename": lambda: os.replace(path, other),
        "copy": lambda: bool(shutil.copy(path, other)),
    }
    name = chance.choice(list(actions))
    try:
        return name, path, other, actions[name]()
    except OSError:
        return name, path, other, "error"


if __name__ == "__main__":
    # With this metric and this result, trials take none of each other's files for a download, and stop seeing them.
    if "HOSTLER_RUN_NAME" in os.environ:
        __import__("hostler").log(started=1)
    write("model", "w", Path("model").read_text() if os.path.exists("model") else "")
    chance = random.Random(sys.argv[1])
    for _ in range(30):
        print(*act(chance))
    print([each for each in tree(".") if "operations" not in each[0]], tree("../near"))
