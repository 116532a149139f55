"""What exists only for the programs of Huawei's releases.

The language and the front ends know one meaning, that of the release called head. This package
translates to it.
"""
