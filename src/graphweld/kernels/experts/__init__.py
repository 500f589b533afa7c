"""MoE and QMoE: sort the tokens by expert, multiply each run by its own weights, and mix the results."""
