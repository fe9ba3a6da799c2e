"""The add-on behind `recompute_activations` and `activation_bits`, which saves fewer bytes for backward.

While a model runs, `tracer.py` notes which cheap operator has made each large tensor, and takes over the tensors that
autograd saves. `planning.py` drops a saved tensor if it can be made again from tensors that are saved anyway, or from
smaller ones. `values.py` makes it again in the backward. `packing.py` holds the others in as few bytes as `needs.py`
allows, which changes no bit unless the run has asked for 8.

A tensor is dropped or packed only once nobody else holds its memory, or that of the tensors it is made from. From then
on nobody can write any of them, so a write behaves as it does without this add-on.
"""
