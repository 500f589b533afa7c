"""Convolutions whose weights are known only at run time, as in training, a gradient or a tracker."""
