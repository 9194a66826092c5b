"""Tests that programs written against release b56dfdc, and the outputs that it stored, keep working.

They use the public interface only. `make.py` took `surface.json` and `outputs.tar.xz` from that release.
If a test fails, mend the code: never make those two files with a later version.
"""
