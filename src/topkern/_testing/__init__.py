"""What a family's `cases.py` is written with. Tests, `bench`, `check` and the tuner all run those cases."""
