"""The Triton source. Only `launch.py` imports it, so all else works where Triton is missing.

Each program widens what it loads to fp32, and takes its offsets in 64 bits. None is specialised on
a number of tokens, so lengths can vary without a new compilation.
"""
