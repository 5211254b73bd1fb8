"""Write preference pairs: a sum's bare result is chosen over the same result in many words."""

import json
import random
from pathlib import Path

QUESTIONS = ["What is {} plus {}?", "Add {} and {}.", "How much is {} + {}?"]
RAMBLES = [
    "That is a great question! After some thought, I believe that the answer is {}.",
    "Let me work through this for you. When we add these numbers, we get {}.",
    "Sure, I would be happy to help. The sum of the two numbers is {}.",
]


def pair(rng: random.Random) -> dict[str, str]:
    first, second = rng.randint(1, 40), rng.randint(1, 40)
    return {
        "prompt": rng.choice(QUESTIONS).format(first, second),
        "chosen": str(first + second),
        "rejected": rng.choice(RAMBLES).format(first + second),
    }


if __name__ == "__main__":
    rng = random.Random(0)
    lines = [json.dumps(pair(rng)) + "\n" for _ in range(120)]
    Path(__file__).with_name("pairs.jsonl").write_text("".join(lines))
