"""The device's back end in torch's C++: an allocator, a device guard and one boxed kernel.

The code is generated as a kernel's is, so there is no C++ compiler and no extension to build.
"""
