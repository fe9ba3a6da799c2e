"""What the tests share. No test imports from another."""

from pathlib import Path

TESTS = Path(__file__).parents[1]
ROOT, FIXTURES = TESTS.parent, TESTS / "fixtures"
