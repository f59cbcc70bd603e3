"""Send English to Laya's English checkpoint, and all other text to its multilingual one.

python examples/route_languages.py [NAME_OR_FOLDER]
"""

import re
import sys

import openjev
from openjev import Choice

QUESTIONS = {"team": Choice("Which team should handle this?", ["billing", "shipping", "technical support"])}
MESSAGES = [
    "I was charged twice for the same order.",
    "Mein Paket ist noch nicht angekommen.",
    "アプリが起動しません。",
    "The app crashes when I open my basket.",
]
ENGLISH_WORDS = {"the", "and", "is", "for", "with", "this", "that", "have", "not", "you", "it", "my", "when", "of"}


def is_english(text: str) -> bool:
    """A cautious guess, since the multilingual checkpoint reads English too. A language detector can replace it."""
    words = re.findall(r"[^\W\d_]+", text.lower())
    return all(map(str.isascii, words)) and len(ENGLISH_WORDS.intersection(words)) >= 2


def main(name: str = "convaiinnovations/laya") -> None:
    models = {"english": openjev.load(name), "multilingual": openjev.load(name, subfolder="multilingual")}
    routes = ["english" if is_english(message) else "multilingual" for message in MESSAGES]
    for route, model in models.items():
        messages = [message for message, chosen in zip(MESSAGES, routes, strict=True) if chosen == route]
        results = model.decide_batch([{"state": message, "questions": QUESTIONS} for message in messages])
        for message, answers in zip(messages, results, strict=True):
            print(f"{route:<13}{answers['team']['choice']:<19}{message}")


if __name__ == "__main__":
    main(*sys.argv[1:])
