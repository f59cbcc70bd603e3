"""Invent support tickets from model-written sentences, labelled by rule: python examples/make_tickets.py FILE"""

import random
import sys
from pathlib import Path

from openjev.data import write_rows

COMPLAINTS = {
    "billing": [
        "I was charged twice.",
        "My invoice shows the wrong amount.",
        "The refund never reached my card.",
        "You took a fee that I did not agree to.",
    ],
    "shipping": [
        "My parcel has not arrived.",
        "The courier left it at the wrong house.",
        "Tracking has not moved for a week.",
        "The box came crushed and wet.",
    ],
    "support": [
        "The app crashes on start.",
        "Search only shows a blank page.",
        "The screen freezes since the update.",
        "Photos fail to upload.",
    ],
    "accounts": [
        "I forgot my password.",
        "My login is locked.",
        "The sign-in code never comes.",
        "Someone else is using my profile.",
    ],
}
# Nothing in these tells the team, so a model that keeps its promise has to pass them on.
VAGUE = ["It has happened again.", "Please call me back.", "Any news on my case?"]
VAGUE_SHARE = 0.1
OPENINGS = ["", "Hello. ", "Hi there. ", "Help! "]


def make_tickets(path: Path, count: int = 2000) -> Path:
    draw, rows = random.Random(0), []
    for number in range(count):
        team = draw.choice(list(COMPLAINTS))
        complaint = draw.choice(VAGUE if draw.random() < VAGUE_SHARE else COMPLAINTS[team])
        rows.append({"text": f"{draw.choice(OPENINGS)}{complaint} Ref {1000 + number}", "team": team})
    write_rows(path, rows)
    return path


if __name__ == "__main__":
    print(f"Wrote {make_tickets(Path(sys.argv[1]))}")
