"""The operators that work in float32 but fail once autocast has made one of their arguments half.

benchmarks/operators.py finds them. A name stands for all its overloads, and for its in-place form if there is one.
"""

# They refuse tensors of several dtypes, or a constant that a half dtype cannot hold.
PARTICULAR = """
    addcdiv addmv addr allclose bilinear cartesian_prod clamp clamp_max clamp_min clip
    constant_pad_nd cross dot embedding_bag fill full_like hardshrink hardtanh heaviside index_add index_copy index_fill
    grid_sampler_2d grid_sampler_3d
    index_put _index_put_impl index_reduce inner isclose lerp linalg_cross linalg_multi_dot logit masked_fill
    masked_scatter meshgrid mv new_full put scatter scatter_add scatter_reduce _sparse_mm tensordot threshold vdot
""".split()

# Products whose other forms autocast has a rule for.
IN_PLACE = ["addbmm", "addmm", "baddbmm"]

# They take a half input beside float32 weights, but no half weights beside a float32 tensor.
NORMS = ["batch_norm", "group_norm", "instance_norm", "layer_norm"]

# They have no half kernel on some device, in forward or in backward, or a GPU's autocast refuses them.
FLOAT32 = """
    angle binary_cross_entropy cdist cholesky cholesky_inverse cholesky_solve complex ctc_loss det geqrf histc histogram
    histogramdd igamma igammac inverse logdet lu_solve lu_unpack nanquantile ormqr pdist pinverse polar qr quantile
    rrelu slogdet sparse_sampled_addmm stft svd triangular_solve view_as_complex
    _native_multi_head_attention _transformer_encoder_layer_fwd _upsample_bicubic2d_aa _upsample_bilinear2d_aa

    fft_fft fft_fft2 fft_fftn fft_hfft fft_hfft2 fft_hfftn fft_ifft fft_ifft2 fft_ifftn fft_ihfft fft_ihfft2 fft_ihfftn
    fft_irfft fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftn

    linalg_cholesky linalg_cholesky_ex linalg_cond linalg_det linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh
    linalg_householder_product linalg_inv linalg_inv_ex linalg_ldl_factor linalg_ldl_factor_ex linalg_ldl_solve
    linalg_lstsq linalg_lu linalg_lu_factor linalg_lu_factor_ex linalg_lu_solve linalg_matrix_norm linalg_matrix_power
    linalg_matrix_rank linalg_norm linalg_pinv linalg_qr linalg_slogdet linalg_solve linalg_solve_ex
    linalg_solve_triangular linalg_svd linalg_svdvals linalg_tensorinv linalg_tensorsolve linalg_vander _lu_with_info

    special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1
    special_chebyshev_polynomial_t special_chebyshev_polynomial_u special_chebyshev_polynomial_v
    special_chebyshev_polynomial_w special_erfcx special_hermite_polynomial_h special_hermite_polynomial_he special_i1
    special_i1e special_laguerre_polynomial_l special_legendre_polynomial_p special_log_ndtr special_modified_bessel_i0
    special_modified_bessel_i1 special_modified_bessel_k0 special_modified_bessel_k1 special_ndtri
    special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1 special_shifted_chebyshev_polynomial_t
    special_shifted_chebyshev_polynomial_u special_shifted_chebyshev_polynomial_v special_shifted_chebyshev_polynomial_w
    special_spherical_bessel_j0 special_zeta
""".split()

# Products that also serve to sum float32 data.
CONTRACTIONS = ["einsum"]

# Products that autocast has no rule for.
GROUPED = ["_grouped_mm"]
