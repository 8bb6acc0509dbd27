from collections import Counter


class IssueCounter:
    """Counts each type of issue in a dataset, and keeps its first example."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def __call__(self, issue: str, example: object) -> None:
        self._counts[issue] += 1
        self._examples.setdefault(issue, str(example)[:300])

    def format_lines(self) -> list[str]:
        examples = self._examples
        return [f"{n} x {issue}, such as {examples[issue]}" for issue, n in self._counts.items()]
