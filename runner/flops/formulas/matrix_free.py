"""Operators known to hold no matrix work, besides views and those that torch tags pointwise or reduction.

Each word is an fnmatch pattern, and also stands for the in-place form. A pattern that is too wide would turn a new
matrix operator into a silent 0, so a test checks the names that these match.
"""

ATEN = {
    "making tensors": """
        empty empty_like empty_permuted empty_quantized empty_strided _empty_*affine_quantized new_empty
        new_empty_strided new_full new_ones new_zeros _new_zeros_with_same_feature_meta full full_like ones ones_like
        zero zeros zeros_like _efficientzerotensor arange range linspace logspace eye scalar_tensor *_window from_file
        tri[lu]_indices fill complex polar fft_*fftfreq lift
    """,
    "random numbers": """
        rand rand_like randint randint_like randn randn_like random randperm bernoulli binomial cauchy exponential
        geometric log_normal multinomial normal normal_functional poisson uniform _philox_* _sample_dirichlet
        _dirichlet_grad _standard_gamma* *dropout native_dropout_backward _masked_scale _fill_mem_eff_dropout_mask
        _cudnn_init_dropout_state
    """,
    "copying and arranging": """
        *_copy copy _copy_from* clone _lazy_clone cat _chunk_cat stack _stack repeat repeat_interleave roll rot90 flip
        tri[lu] diag_embed block_diag *_pad[123]d *_pad[123]d_backward constant_pad_nd *_shuffle pixel_unshuffle col2im
        im2col unfold_backward select_backward slice_backward diagonal_backward _pin_memory _resize_output
        _pack_padded_sequence _jagged_to_padded_dense_forward _padded_dense_to_jagged_forward _nested_* to_padded_tensor
        to_mkldnn _mkldnn_reshape _mkldnn_transpose mkldnn_reorder_* _cudnn_rnn_flatten_weight _conj_physical set
        shallow_copy_data
    """,
    "indexing": """
        index index_add index_fill index_put index_reduce index_select _index_put_impl _unsafe_*index* gather take put
        scatter scatter_add scatter_reduce *_scatter masked_fill masked_scatter_backward masked_select where nonzero
        nonzero_static embedding embedding_dense_backward embedding_renorm _embedding_bag*
    """,
    "sorting and reducing": """
        sort topk kthvalue median nanmedian mode _unique* unique_* bincount bucketize searchsorted histc histogram
        _histogramdd_* isin cummax cummin _cumm??_helper cumprod cumsum *logcumsumexp sum prod count_nonzero std_mean
        var_mean _aminmax trace dist norm native_norm renorm *segment_reduce* hash_tensor allclose _is_a??_true
        _pdist_* max min all any amax amin aminmax argmax argmin logsumexp mean nansum std var linalg_vector_norm
    """,
    "elementwise, but untagged": """
        abs add _add_relu sub rsub mul div floor_divide remainder copysign heaviside gcd lcm xlogy eq ne ge gt le lt
        isinf isnan bitwise_* __*shift_ __i??__ __i???__ linalg_cross
        _foreach_[!m]* _foreach_m[aiu]*
    """,
    "activations": """
        relu celu elu elu_backward gelu gelu_backward glu glu_backward glu_*jvp hardshrink* hardsigmoid* hardswish*
        hardtanh* leaky_relu* log_sigmoid_* mish* silu* _prelu_kernel* rrelu_with_noise* softplus* softshrink*
        threshold* *softmax *softmax_backward *softmax_backward_data _thnn_fused_*_cell* _transform_bias_rescale_qkv
    """,
    "norms and losses": """
        *batch_norm* native_group_norm* *layer_norm native_layer_norm_backward _fused_rms_norm* _weight_norm_interface*
        *_loss *_loss_backward *_loss_forward nll_loss2d_* binary_cross_entropy*
    """,
    "pooling, resampling and transforms": """
        *_pool[123]d* max_unpool[23]d *upsample_* *grid_sampler* *affine_grid_generator* _fft_?2?
    """,
    "optimizers and loss scaling": "_fused_adagrad _fused_adam _fused_adamw _fused_sgd _amp_*",
    "quantising": """
        quantize_per_* dequantize *fake_quantize_* _fused_moving_avg_obs_fq_helper* _make_per_*_quantized_tensor q_*
        qscheme int_repr _convert_weight_to_int4pack* _dyn_quant_pack_4bit_weight _cslt_compress
    """,
    "sparse layouts": """
        _coalesce _coalesced _convert_indices_* _to_dense _to_sparse* *sparse_co*_tensor* copy_sparse_to_sparse
        sparse_mask _sparse_mask_projection sparse_resize* resize_as_sparse _sparse_sum* _sparse_csr_sum
        _sparse_csr_prod _spdiags _sparse_semi_structured_apply* _sparse_semi_structured_tile
    """,
    "questions and checks": """
        _local_scalar_dense equal is_* dense_dim sparse_dim _dim[IV] _nnz _has_same_storage_numel _fused_sdp_choice
        _use_*_ctc_loss *_assert_* *sym_constrain_range* sym_* size stride numel dim storage_offset
        _linalg_check_errors _validate_* _make_dep_token _print record_stream _test_* _foobar
    """,
}
OTHERS = """
    prims::[!s]* prims::s[!v]* profiler::* c10d::* _c10d_functional::* _c10d_functional_autograd::* _dtensor::*
    c10d_functional::* fsdp::* rngprims::* quantization::* quantized_decomposed::*quantize_per_*
    quantized_decomposed::choose_qparams* inductor::accumulate_grad inductor::resize_storage_bytes
    inductor::_reinterpret_tensor *::*_prepack *::*_prepack_* *::*_unpack *::*_unpack_fp16 *::*_reorder_*_weight
    *quantized::add* quantized::mul* quantized::cat* quantized::*_norm* quantized::embedding* quantized::max_pool*
    quantized::make_quantized_cell_params* quantized::*elu quantized::relu6 quantized::clamp quantized::dropout
    quantized::hardswish quantized::sigmoid quantized::softmax quantized::threshold onednn::qadd* onednn::qmul*
    onednn::qbatch_norm2d
"""
PATTERNS = (*(f"aten::{word}" for words in ATEN.values() for word in words.split()), *OTHERS.split())
