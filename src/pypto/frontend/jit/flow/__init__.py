"""Follows what Python assigns through run-time loops and branches, and makes variables of it."""
