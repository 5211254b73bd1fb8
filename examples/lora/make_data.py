"""Write a spreadsheet of support tickets, each with the team that should get it."""

import csv
import random
from pathlib import Path

TROUBLES = {
    "billing": ["I was charged twice for {}", "The invoice for {} is wrong", "Refund {}, please"],
    "shipping": ["I am still waiting for {}", "The courier lost {}", "Where is {} now"],
    "repairs": ["A part of {} broke off", "There is a crack in {}", "I cannot switch on {}"],
}
THINGS = ["my lamp", "the kettle", "our clock", "the heater", "my radio", "the fan"]
OPENINGS = ["", "Hello. ", "Good morning! ", "Sorry to bother you. ", "This is urgent. "]
ENDINGS = [".", ". Thanks.", ". Can you help?", ". Please call me."]


def ticket(rng: random.Random) -> tuple[str, str]:
    team = rng.choice(list(TROUBLES))
    trouble = rng.choice(TROUBLES[team]).format(rng.choice(THINGS))
    return f"{rng.choice(OPENINGS)}{trouble}{rng.choice(ENDINGS)}", team


if __name__ == "__main__":
    rng = random.Random(0)
    # Each ticket once, so that none of those held out was trained on.
    tickets = list(dict.fromkeys(ticket(rng) for _ in range(400)))[:200]
    with Path(__file__).with_name("tickets.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("text", "team"), *tickets])
