"""Times everything that users call, cold and warm, at two sizes, and beside the peers."""
