"""Reads and writes kinds of file, knowing nothing of what they hold."""
