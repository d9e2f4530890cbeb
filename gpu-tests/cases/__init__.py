"""The programs that correctness.py runs, each with and without ulms."""
