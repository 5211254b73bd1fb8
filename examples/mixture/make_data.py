"""Write the mixture's second source: sums in words."""

import json
import random
from pathlib import Path

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]


def sentence(rng: random.Random) -> str:
    first, second = rng.randint(0, 5), rng.randint(0, 5)
    return f"{WORDS[first].title()} and {WORDS[second]} make {WORDS[first + second]}."


if __name__ == "__main__":
    rng = random.Random(0)
    documents = (" ".join(sentence(rng) for _ in range(4)) for _ in range(120))
    lines = [json.dumps({"text": text}) + "\n" for text in documents]
    Path(__file__).with_name("sums.jsonl").write_text("".join(lines))
