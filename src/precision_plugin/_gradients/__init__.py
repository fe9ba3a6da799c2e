"""The loss scales, the scale that the gradients carry, and which have overflowed. `owner.Gradients` owns them."""
