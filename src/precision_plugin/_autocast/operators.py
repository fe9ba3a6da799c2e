"""Which operators run in 16 bits, on every device. benchmarks/operators.py checks this table against float32.

Heavy products run in 16 bits by torch's own autocast rules. An operator that is cheap and sensitive to rounding runs in
float32, and returns float32. An operator that is not named here runs in the dtype of its inputs, or, if it is a
composite, by the rules of its parts. A name stands for all overloads of the operator.
"""

FLOAT32 = {
    "sums and scans": """
        sum nansum mean nanmean prod cumsum cumprod logsumexp logcumsumexp var std var_mean std_mean trace cov corrcoef
        trapezoid trapz cumulative_trapezoid gradient bincount col2im embedding_bag
    """,
    "exponentials, logarithms and powers": """
        softmax log_softmax exp exp2 expm1 log log2 log10 log1p logaddexp logaddexp2 xlogy pow sqrt rsqrt reciprocal
        sigmoid log_sigmoid logit softplus sinh cosh tan asin acos acosh atanh erfinv lgamma mvlgamma digamma polygamma
        igamma igammac angle
    """,
    "norms": """
        norm frobenius_norm nuclear_norm renorm dist pdist cdist pairwise_distance cosine_similarity layer_norm
        native_layer_norm group_norm rms_norm
    """,
    "losses": """
        nll_loss nll_loss2d binary_cross_entropy binary_cross_entropy_with_logits ctc_loss kl_div
        l1_loss mse_loss smooth_l1_loss huber_loss poisson_nll_loss soft_margin_loss margin_ranking_loss
        multi_margin_loss multilabel_margin_loss triplet_margin_loss hinge_embedding_loss cosine_embedding_loss
        torch_nn::_linear_cross_entropy_batch_chunked torch_nn::_linear_cross_entropy_batch_chunked_no_reduction
    """,
    "products with a vector": "dot vdot mv addmv addr cross",
    "linear algebra": """
        cholesky cholesky_inverse cholesky_solve det geqrf inverse logdet lu_solve lu_unpack matrix_exp ormqr pinverse
        qr slogdet svd triangular_solve _lu_with_info sparse_sampled_addmm _sparse_mm
    """,
    "spectra and complex numbers": "stft complex polar view_as_complex",
    "resampling, whose coordinates need digits and whose backward sums": """
        grid_sampler grid_sampler_2d grid_sampler_3d affine_grid_generator
    """,
    "statistics and quantisation": """
        histc histogram histogramdd quantile nanquantile fake_quantize_per_tensor_affine
        fake_quantize_per_channel_affine fused_moving_avg_obs_fake_quant _fake_quantize_learnable_per_tensor_affine
        _fake_quantize_learnable_per_channel_affine
    """,
    "special functions": """
        special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1
        special_chebyshev_polynomial_t special_chebyshev_polynomial_u special_chebyshev_polynomial_v
        special_chebyshev_polynomial_w special_erfcx special_hermite_polynomial_h special_hermite_polynomial_he
        special_i0e special_i1 special_i1e special_laguerre_polynomial_l special_legendre_polynomial_p special_log_ndtr
        special_modified_bessel_i0 special_modified_bessel_i1 special_modified_bessel_k0 special_modified_bessel_k1
        special_ndtr special_ndtri special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1
        special_shifted_chebyshev_polynomial_t special_shifted_chebyshev_polynomial_u
        special_shifted_chebyshev_polynomial_v special_shifted_chebyshev_polynomial_w special_spherical_bessel_j0
        special_zeta special_entr special_xlog1py
    """,
    "those that lack a half kernel on some device": """
        avg_pool3d rrelu _native_multi_head_attention _transformer_encoder_layer_fwd
    """,
}
# These families run in float32 too, including whatever a release of torch adds to them. Each pattern must match an
# operator's whole name.
FLOAT32_FAMILIES = {
    "linear algebra, but for a view and two heavy products": r"linalg_(?!_|diagonal$|matmul$|multi_dot$).+",
    "Fourier transforms, without their helpers": r"fft_.+(?<!freq)(?<!shift)",
    "interpolation": r"_?upsample_.+(?<!_backward)",
}
# These float32 operators are frequent. Where torch's autocast has a rule for one, we leave it to that rule, which needs
# no call into Python.
COMMON = "sum softmax log_softmax exp log pow rsqrt layer_norm native_layer_norm group_norm rms_norm mse_loss".split()

# The CPU's autocast leaves the next float32 operators in 16 bits, and a run is to take no more memory than under that.
# These keep their dtype on a CPU, whose kernels sum in float32 and round once.
HALF_ON_CPU = "group_norm upsample_nearest1d upsample_nearest2d upsample_nearest3d".split()
# These save their half input for backward, and not its float32 copy. The CPU's half kernel for a layer norm is no way
# out, since it sums the weight's gradient in 16 bits.
SAVED_IN_HALF_ON_CPU = "layer_norm rms_norm log".split()
# So does a power, except for a cube in bfloat16, which keeps its dtype there as `x * x * x` does. GELU's approximation
# has one, after which all its further results would be float32.
POWER = ["pow"]

# This loss runs in float32 too, and over many classes it does so a few rows at a time.
CROSS_ENTROPY = ["cross_entropy_loss"]

# CUDA's autocast leaves these float32 operators in 16 bits. So for half inputs their result is rounded late (see
# `late_rounding.py`): a kernel from outside torch gets 16 bits, and torch's own operators get all digits.
ROUNDED_LATE = """
    mean nanmean var std var_mean std_mean sigmoid log_sigmoid logit sqrt exp2 logaddexp logaddexp2 xlogy acosh atanh
    lgamma digamma cross grid_sampler avg_pool3d rrelu
""".split()
# These operators keep the dtype of their inputs. If an input is rounded late, so is their result, as for a view.
STILL_ROUNDED_LATE = """
    add sub rsub mul div true_divide neg abs lerp addcmul addcdiv where masked_fill clamp clamp_min clamp_max clip
    maximum minimum amax amin relu leaky_relu elu gelu silu tanh sin cos dropout cat concat stack clone contiguous
    reshape flatten repeat repeat_interleave tile roll flip constant_pad_nd index index_select gather
""".split()

# These operators add many terms into one place, and do so in float32. Their in-place forms round the sum once, into the
# tensor that is written.
SCATTER_SUMS = "scatter_add index_add".split()
# These do so if `accumulate` is set, or if `reduce` asks for more than a maximum or a minimum.
SCATTER_SUMS_IF_ASKED = "index_put _index_put_impl put scatter scatter_reduce index_reduce segment_reduce".split()
ROUNDED_ONCE = "cumsum_ cumprod_ pow_ rrelu_ igamma_ igammac_".split()

# These operators run in the dtype of their input. Their backward is a scatter-sum, which is done in float32 if it may
# add many terms into one place.
INDEXING = "index index_select gather take embedding".split()
PADDING = "replication_pad1d replication_pad2d replication_pad3d".split()
WINDOWS = {  # each with the names of its arguments for the window's size and step
    "avg_pool2d": ("kernel_size", "stride"),
    "im2col": ("kernel_size", "stride"),
    "unfold": ("size", "step"),
}

# These operators run in 16 bits, unless an operand is sparse or a vector, or the operands are float32 and one of them
# is a constant or is thin. `rules.py` has the exact conditions.
PRODUCTS = "matmul linalg_matmul mm bmm einsum tensordot".split()
AFFINE = ["linear", "addmm"]  # these multiply by a weight, and run in float32 only if that is a vector
CONVOLUTIONS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d".split()
MASKED_PRODUCTS = {"scaled_dot_product_attention": "attn_mask", "baddbmm": "self"}  # each with its mask argument
RECURRENT = "lstm gru rnn_tanh rnn_relu".split()  # `recurrent.py` has their rule
GROUPED = ["_grouped_mm"]  # torch's autocast has no rule for this product

# These operators run in the dtype of their inputs. But they refuse mixed dtypes, or may get a constant that is too
# large or too small for a half dtype. Such a call runs in float32. In place, the operands take the dtype of the tensor
# that is written.
PARTICULAR = """
    addcdiv addcmul allclose atan2 bilinear cartesian_prod clamp clamp_max clamp_min clip constant_pad_nd fill full_like
    hardshrink hardtanh heaviside index_copy index_fill inner isclose lerp linalg_multi_dot masked_fill masked_scatter
    meshgrid new_full threshold
""".split()
IN_PLACE = "addbmm addmm baddbmm addmv addr logit".split()  # only their in-place forms are treated in that way
WRITE_A_CONSTANT = "clamp clamp_max clamp_min clip fill hardtanh index_fill masked_fill scatter threshold".split()

# These operators promote mixed dtypes by themselves, but the CPU's autocast rule refuses the half dtype that is not its
# own. So they bypass that rule.
LEFT_ALONE = ["cat", "stack"]

# These operators take a half input beside float32 weights and statistics, but not the reverse.
BATCH_NORMS = ["batch_norm", "instance_norm"]
