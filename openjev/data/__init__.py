"""Reading tables and labelled examples."""

from .examples import Example
from .reading import read_examples

__all__ = ["Example", "read_examples"]
