"""Matrix products, and the layers that are built on them."""
