"""The plugin's tests need it installed, so test_format1.py runs them in a process of their own."""

collect_ignore = ["plugin"]
