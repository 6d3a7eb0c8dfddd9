"""The migration of saved states and search caches of version 1.

Those name their model by a fingerprint, and hold a grid's masses without its nodes. So this package
keeps how version 1 worked both out. It must not change, or such files would no longer open.
"""
