"""Bounds on what a model may ask for, all well above what real models need."""

# Real models nest control flow three or four deep. Protobuf cannot read back more than about thirty graphs.
DEEPEST_GRAPH = 30
DEEPEST_CALL = 100
# Nodes after all functions are inlined. A few lines of functions that call one another can stand for billions.
MOST_NODES = 1_000_000
# A node is folded only if its results are at most this much larger than its operands. Otherwise it runs with the model.
LARGEST_FOLD_GROWTH = 64 << 20
# The same, summed over the model.
TOTAL_FOLD_GROWTH = 1 << 30
# A model that would compute a larger tensor from its constants is refused.
LARGEST_CONSTANT = 4 << 30
