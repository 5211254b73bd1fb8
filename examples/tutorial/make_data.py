"""Write a spreadsheet of reminders, each with the line that it should become in a calendar."""

import csv
import random
from pathlib import Path

TASKS = [
    *("call the bank", "water the plants", "pay the rent", "book a table", "feed the cat"),
    *("collect the parcel", "send the invoice", "clean the oven", "renew my passport"),
    *("buy train tickets", "return the drill", "back up the laptop"),
]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
PHRASINGS = [
    "Remind me to {task} on {day} at {time}.",
    "On {day} at {time}, I have to {task}.",
    "I must {task} at {time} on {day}.",
    "Don't let me forget to {task}: {day}, {time}.",
]


def reminder(rng: random.Random) -> tuple[str, str]:
    task, day, hour = rng.choice(TASKS), rng.choice(DAYS), rng.randint(8, 19)
    time = f"{(hour - 1) % 12 + 1} {'am' if hour < 12 else 'pm'}"
    message = rng.choice(PHRASINGS).format(task=task, day=day, time=time)
    return message, f"{day[:3]} {hour:02}:00 | {task}"


if __name__ == "__main__":
    rng = random.Random(0)
    rows = list(dict.fromkeys(reminder(rng) for _ in range(300)))[:160]
    rows.insert(40, ("Remind me to do that thing.", ""))  # for `data inspect` to find
    with Path(__file__).with_name("reminders.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("message", "entry"), *rows])
