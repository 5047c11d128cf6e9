"""Devices, processes and how a computation is fitted to them."""
