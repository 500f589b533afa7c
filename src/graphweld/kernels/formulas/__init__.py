"""Element-wise and row-wise arithmetic as one mechanism: a group on its own, an epilogue, or attention's softmax."""
