"""Native kernels, and the pool that runs them."""

# Kernel choices that `disable=` switches off, beside the names of properties.
SWITCHES = ("concat_in_place", "native", "onednn", "paired_products", "parallel_nodes", "skip_masked", "winograd")
