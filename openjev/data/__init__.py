"""Reading labelled examples, and writing tables."""

from .examples import Example
from .reading import read_examples
from .writing import write_rows

__all__ = ["Example", "read_examples", "write_rows"]
