"""The operator table, with a file for each family, and the checks that read it.

`structops check`, `structops sweep`, the contract suite and the docs' support table all read this
one table. A new operator adds a row to it, not a test file.
"""
