"""Starts, watches and stops jobs on Cloud TPU slices and SSH hosts, from any machine."""
