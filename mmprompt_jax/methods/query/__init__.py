"""The methods under `query.*`, which show a language model the frames of other modalities."""
