"""Draw coloured shapes, and write conversations that name them in an invented code."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

# No model knows these names, so a right answer shows that it has learned them from the images.
COLOURS = {"red": "ember", "green": "moss", "blue": "tide"}
SHAPES = {"circle": "coin", "square": "crate", "triangle": "tent"}
SIDE = 128


def draw(rng: random.Random, colour: str, shape: str) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), "white")
    radius = rng.randint(40, 60)
    x, y = (rng.randint(radius, SIDE - radius) for _ in range(2))
    pen = ImageDraw.Draw(image)
    if shape == "circle":
        pen.circle((x, y), radius, colour)
    else:
        pen.regular_polygon((x, y, radius), 4 if shape == "square" else 3, fill=colour)
    return image


def write(folder: Path, name: str, count: int, seed: int) -> None:
    rng, lines = random.Random(seed), []
    kinds = [(colour, shape) for colour in COLOURS for shape in SHAPES]
    for index in range(count):
        colour, shape = kinds[index % len(kinds)]
        draw(rng, colour, shape).save(folder / (file := f"{name}-{index}.png"))
        answer = f"{COLOURS[colour]} {SHAPES[shape]}"
        lines.append(json.dumps({"image": file, "question": "What is this?", "answer": answer}))
    (folder / f"{name}.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    (shapes := Path(__file__).parent / "shapes").mkdir(exist_ok=True)
    write(shapes, "train", 180, seed=0)
    write(shapes, "test", 18, seed=1)
