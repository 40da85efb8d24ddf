"""Attention and its gradient, a block of scores at a time."""

from tilewright.cpu.context import Answers, Context
from tilewright.operations.attention import DotProductAttention


def propose(operation: DotProductAttention, context: Context) -> Answers:
    return []
