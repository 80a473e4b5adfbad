"""Requests to a chat model: edits, whose answers are mostly copies, and chats, whose are not."""

_STOCK = '''\
import json
from pathlib import Path


class Inventory:
    """Counts the items in a warehouse."""

    def __init__(self, path):
        self.path = Path(path)
        self.items = {}

    def add(self, name, count=1):
        if count <= 0:
            raise ValueError("count must be positive")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count=1):
        left = self.items.get(name, 0) - count
        if left < 0:
            raise KeyError(f"not enough of {name}")
        self.items[name] = left

    def total(self):
        return sum(self.items.values())

    def running_low(self, limit=5):
        return sorted(name for name, count in self.items.items() if count < limit)

    def save(self):
        self.path.write_text(json.dumps(self.items, indent=2))

    def load(self):
        if self.path.exists():
            self.items = json.loads(self.path.read_text())
'''
_GRADES = '''\
import csv
import statistics


class Gradebook:
    """Keeps the marks of one course."""

    def __init__(self, title, pass_mark=50):
        self.title = title
        self.pass_mark = pass_mark
        self.marks = {}

    def record(self, student, mark):
        if not 0 <= mark <= 100:
            raise ValueError("a mark lies between 0 and 100")
        self.marks.setdefault(student, []).append(mark)

    def average(self, student):
        return statistics.mean(self.marks[student])

    def failing(self):
        return [s for s in self.marks if self.average(s) < self.pass_mark]

    def export(self, filename):
        with open(filename, "w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["student", "average"])
            for student in sorted(self.marks):
                writer.writerow([student, round(self.average(student), 1)])
'''


def _edit(source: str, old: str, new: str) -> str:
    task = f"Rewrite this file with the class {old} renamed to {new}. Keep everything else."
    return f"```python\n{source}```\n\n{task}"


EDITS = _edit(_STOCK, "Inventory", "Stock"), _edit(_GRADES, "Gradebook", "Register")
CHATS = (
    "Explain how a hash table works.",
    "Write a story about a lighthouse keeper.",
    "Give me some advice for a first job interview.",
    "Why is the sky blue? Answer in detail.",
    "Plan a weekend in Rome.",
    "Describe how bread is made.",
    "What caused the fall of the Roman Empire?",
    "Write a letter to a friend who has moved abroad.",
)
