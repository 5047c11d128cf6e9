"""Turns a run's model into graphs for ONNX Runtime, by way of the converter jax2onnx.

`tracing` traces the one Flax model, and `rewording` puts that trace in terms that the converter
handles well. `converting` calls the converter, `quantising` makes the encoders int8, and `graphs`
joins these steps and returns the files.
"""
