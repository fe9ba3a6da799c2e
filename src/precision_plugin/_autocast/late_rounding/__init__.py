"""Late rounding: a gate or a mean reaches a kernel in 16 bits, as under CUDA's autocast, but keeps float32's digits.

Such a result is computed in float32. Once it is combined with a half activation, its further digits are of no use, and
the result is an ordinary half tensor. Until then eager code has it as a `Rounded` (`tensor.py`), which is a half tensor
to a kernel from outside torch, and float32 to torch's own functions. So `1 - sigmoid(x)` and a loss on it are exact.
A compiled graph cannot hand both to the code after it, so there the value is plain float32 until then (`graphs.py`).
"""
