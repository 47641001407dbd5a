"""The default on minibatches: steps in the metric's eigenbasis, damped and averaged. See `method`."""
