"""The rig that measures the judging rules: `python -m fedjury.scripts.judging --help`."""
