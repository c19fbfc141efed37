"""Ask the library's agents: the built-in one, one from a manifest, and one from Python."""

import argparse
import sys

import anyio

from agentroster.events import printable
from containers.library import open_library

QUESTIONS = [
    ("chat", "Do flights need approval?"),
    ("librarian", "How many days of holiday do I have?"),
    ("librarian", "Which files match *.md?"),
    ("librarian", "What is 5 miles in km?"),
    ("word-counter", "How many words are these?"),
]


def main(arguments: list[str] | None = None) -> None:
    registry, report = open_library()
    agents = {agent.id.spelling: agent.metadata.source for agent in registry.agents.list()}
    parser = argparse.ArgumentParser(prog="python -m examples.library", description=__doc__)
    parser.add_argument("question", nargs="?")
    parser.add_argument("--agent", choices=agents, default="librarian")
    options = parser.parse_args(arguments)
    for problem in report.problems:
        print(problem, file=sys.stderr)
    print("The agents follow rules, and call no model.")
    for agent, question in [(options.agent, options.question)] if options.question else QUESTIONS:
        answer = anyio.run(registry.agents.invoke, agent, question)
        print(f"\n[{agent}, {agents[agent]}] {printable(question)}\n    -> {printable(answer)}")


if __name__ == "__main__":
    main()
