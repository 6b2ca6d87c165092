"""A small experiment on the files that the fixture `here` writes, for tests that train nothing."""


def grid(task=(), **changes):
    task = {"task": "task.toml", "train": "train.csv", "evaluation": "test.csv", **dict(task)}
    return {"tasks": [task], "models": ["model"], "methods": ["finetune"]} | changes


def texts(rows):
    return {" ".join(row.fields["text"].lower().split()) for row in rows or []}
