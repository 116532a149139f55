"""The benchmark of the C++ front end."""
