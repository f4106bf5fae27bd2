//! What the names of kernels and of operators say that a kernel does.
//!
//! All that the analysis knows about the kernels of libraries and compilers is in [`KERNELS`]. To
//! teach it another kernel, add a pattern to the right row, and the kernel's name to the test
//! below.

use serde::Serialize;

/// What a kernel does. Programs rely on the names that these have in `--json`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum KernelClass {
    MatrixProduct,
    Convolution,
    Attention,
    Elementwise,
    Reduction,
    LayoutChange,
    Optimizer,
    Communication,
    #[default]
    Unknown,
}

/// Something more that a kernel's name gives away, and that a finding looks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hint {
    /// It multiplies fp32 numbers at their full precision.
    PlainFp32,
    /// The library chose it because the rows of an operand do not start at multiples of 16 bytes.
    Misaligned,
    Softmax,
    SoftmaxBackward,
    /// A compiler or its author has already fused it with its neighbours.
    Fused,
    /// It converts between channels first and channels last, for a convolution.
    ChannelsTranspose,
    Transpose,
    /// It normalizes or pools a tensor that has its channels first.
    ChannelsFirst,
    /// Its purpose is to wait, so it needs few blocks.
    Waits,
}

/// What is known about a kernel from its name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KernelKind {
    pub class: KernelClass,
    pub hint: Option<Hint>,
}

/// A kernel has the class and the hint of the first row with a pattern that occurs in its name, in
/// lower case. In a pattern, `*` stands for any text and a leading `^` for the start of the name.
#[rustfmt::skip]
const KERNELS: &[(KernelClass, Option<Hint>, &[&str])] = {
    use Hint::*;
    use KernelClass::*;
    &[
        // These are PyTorch's templates. Their arguments may have any word, so they come first.
        (Elementwise, None, &["elementwise_kernel", "elementwise_grid_stride"]),
        (Optimizer, Some(Fused), &[
            "fusedadam", "fusedsgd", "fusedadagrad", "adamfunctor", "sgdfunctor", "lambstage",
            "koptimizer",
        ]),
        (Reduction, None, &["multi_tensor_apply*norm", "lpnorm_cleanup"]),
        (Elementwise, None, &["multi_tensor_apply"]),
        (Reduction, None, &["native::reduce_kernel"]),

        // Inductor names a Triton kernel by its kind, and by the operators that it has fused.
        (Elementwise, Some(Fused), &["^triton_poi_", "^triton_for_"]),
        (Attention, None, &["^triton_tem_*attention"]),
        (Convolution, None, &["^triton_tem_*convolution", "^triton_convolution"]),
        (MatrixProduct, None, &["^triton_tem_", "^triton_mm", "^triton_bmm"]),
        (Reduction, Some(Fused), &["^triton_*log_softmax"]),
        (Reduction, Some(SoftmaxBackward), &["^triton_*softmax_backward"]),
        (Reduction, Some(Softmax), &["^triton_*_softmax"]),
        (Reduction, Some(Fused), &["^triton_red_", "^triton_per_"]),

        // XLA names a fusion by its kind, and by its last operations.
        (LayoutChange, Some(Transpose), &[
            "^input_transpose_fusion", "^loop_transpose_fusion", "^wrapped_transpose",
        ]),
        (Reduction, Some(Fused), &[
            "^input_*reduce*fusion", "^loop_*reduce*fusion", "^wrapped_reduce",
        ]),
        (Elementwise, Some(Fused), &["^loop_*fusion", "^wrapped_"]),

        // These belong to an attention layer, but only move or rotate its keys and values.
        (Elementwise, Some(Fused), &["reshape_and_cache", "store_kvcache", "rotary_embedding"]),
        (Attention, None, &[
            "fmha", "flash_fwd", "flash_bwd", "flashattn", "_sdpa_", "attention", "attn_fwd",
            "attn_bwd", "^bwd_kernel_d", "compute_dot_do_o", "convert_dq_to_16bits",
            "flashinfer::batch",
        ]),

        // These are cuDNN's and MIOpen's.
        (LayoutChange, Some(ChannelsTranspose), &[
            "nchwtonhwc", "nhwctonchw", "^batched_transpose_", "transpose_nchw2cnhw",
            "transpose_cnhw2nchw",
        ]),
        (Convolution, Some(PlainFp32), &[
            "scudnn", "convolve_sgemm<float", "dgrad_engine<float", "wgrad_alg*_engine<float",
            "implicit_gemm*_f32f32_f32f32*ffma", "simt_sfprop", "simt_sdgrad", "simt_swgrad",
        ]),
        (Convolution, None, &[
            "fprop", "dgrad", "wgrad", "implicit_gemm", "implicitgemm", "convolve", "convolution",
            "conv2d", "conv3d", "conv_depthwise", "winograd", "16cudnn", "884cudnn", "1688cudnn",
            "im2col", "im2d2col", "im3d2col", "col2im", "fft2d_", "^igemm_fwd", "^igemm_bwd",
            "^igemm_wrw", "miopen*conv", "naive_conv", "grouped_conv",
        ]),

        // These are cuBLAS's and CUTLASS's. An operand needs an alignment of eight numbers of 16
        // bits, or four of TF32. AMD's `Cijk` kernels have their types after the layout.
        (MatrixProduct, Some(PlainFp32), &[
            "^sgemm", "_sgemm", "gemm_f32f32_f32f32*ffma", "^cijk_a???_b???_s_",
            "^cijk_a???_b???_sb_",
        ]),
        (MatrixProduct, Some(Misaligned), &[
            "tensorop*gemm*_align1>", "tensorop*gemm*_align2>", "tensorop*f16*_align4>",
        ]),
        (MatrixProduct, None, &[
            "gemm", "gemv", "nvjet", "^cijk_", "matmul", "^bmm_", "splitkreduce", "marlin",
            "wvsplitk", "fused_moe_kernel",
        ]),

        // The last but one of this template's arguments says whether it takes the logarithm.
        (Reduction, None, &["logsoftmax", "log_softmax", "softmax_warp_*true, false>", "topk"]),
        (Reduction, Some(SoftmaxBackward), &["softmax*backward", "softmax*bwd"]),
        (Reduction, Some(Softmax), &["softmax"]),
        (Reduction, None, &["batch_norm*channels_last"]),
        (Reduction, Some(ChannelsFirst), &[
            "batch_norm_backward_kernel", "batch_norm_collect_statistics_kernel", "bn_fw_tr_1c11",
            "bn_bw_1c11", "max_pool_*_nchw",
        ]),
        (Elementwise, Some(ChannelsFirst), &["batch_norm_transform_input_kernel"]),
        (Reduction, None, &[
            "batch_norm", "batchnorm", "layer_norm", "layernorm", "rms_norm", "rmsnorm",
            "groupnorm", "rowwisemoments", "gammabeta", "max_pool", "avg_pool", "average_pool",
            "nll_loss", "devicereduce",
        ]),

        (LayoutChange, Some(Transpose), &["transpose"]),
        (LayoutChange, None, &["catarraybatchedcopy", "permute", "nhwcaddpadding"]),
        (Elementwise, Some(Fused), &["act_and_mul"]),
        (Elementwise, None, &["dropout_kernel", "_vectorized?_kernel"]),
        (Unknown, Some(Waits), &["spin", "sleep", "wait", "barrier", "delay"]),
    ]
};

/// These are operators, autograd's nodes and PyTorch's functions, by the same kind of pattern. They
/// say what the kernels under them are for.
#[rustfmt::skip]
const OPERATORS: &[(KernelClass, &[&str])] = &[
    (KernelClass::Convolution, &[
        "^aten::*convolution", "^aten::conv?d", "^convolutionbackward", "^conv?d._conv_forward",
    ]),
    (KernelClass::Attention, &["^aten::_*_attention_forward", "^aten::_*_attention_backward"]),
    (KernelClass::MatrixProduct, &[
        "^aten::mm", "^aten::bmm", "^aten::addmm", "^aten::baddbmm", "^aten::_scaled_mm",
    ]),
];

impl KernelKind {
    pub fn of_name(name: &str) -> Self {
        let name = name.to_ascii_lowercase();
        let row = KERNELS.iter().find(|(.., patterns)| has_any(&name, patterns));
        row.map_or_else(Self::default, |&(class, hint, _)| Self { class, hint })
    }
}

impl KernelClass {
    /// Returns what the kernels of an operator or a function with this name are for, if it is
    /// known.
    pub fn of_operator(name: &str) -> Option<Self> {
        let name = name.to_ascii_lowercase();
        OPERATORS.iter().find(|(_, patterns)| has_any(&name, patterns)).map(|&(class, _)| class)
    }

    /// Returns the class of a kernel that has this one by its name, and runs for `purpose`.
    #[inline]
    pub fn used_for(self, purpose: Option<Self>) -> Self {
        match (self, purpose) {
            (Self::Unknown, Some(purpose))
            | (Self::MatrixProduct, Some(purpose @ Self::Convolution))
            | (Self::Elementwise | Self::Reduction, Some(purpose @ Self::Optimizer)) => purpose,
            _ => self,
        }
    }

    /// Returns whether the class is made of multiplications that tensor cores could do.
    pub fn multiplies_matrices(self) -> bool {
        matches!(self, Self::MatrixProduct | Self::Convolution | Self::Attention)
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::MatrixProduct => "matrix product",
            Self::Convolution => "convolution",
            Self::Attention => "attention",
            Self::Elementwise => "elementwise",
            Self::Reduction => "reduction",
            Self::LayoutChange => "layout change",
            Self::Optimizer => "optimizer",
            Self::Communication => "communication",
            Self::Unknown => "unknown",
        }
    }
}

/// Returns whether one of `patterns` occurs in `name`. A `?` stands for any one character.
fn has_any(name: &str, patterns: &[&str]) -> bool {
    patterns.iter().any(|pattern| match pattern.strip_prefix('^') {
        Some(from_start) => matches(name, from_start, ""),
        None => matches(name, pattern, "*"),
    })
}

/// A wildcard match is slow, so it is tried only on a name that has the pattern's first word.
fn matches(name: &str, pattern: &str, before: &str) -> bool {
    let first_word = pattern.split(['*', '?']).next().unwrap_or_default();
    let has_first_word =
        if before.is_empty() { name.starts_with(first_word) } else { name.contains(first_word) };
    has_first_word
        && (first_word.len() == pattern.len()
            || wildmatch::WildMatch::new(&format!("{before}{pattern}*")).matches(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// These names are from real traces, with some of their templates' arguments cut.
    const NAMES: &str = "
        nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_NNT
        sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize128x128x8_stage3_warpsize2x2x1_ffma_aligna4
        sm90_xmma_gemm_f32f32_tf32f32_f32_nn_n_tilesize128x128x32_warpgroupsize1x1x1
        void cutlass::Kernel2<cutlass_80_simt_sgemm_128x256_8x4_nt_align1>(Params)
        void cutlass::Kernel2<cutlass_75_tensorop_bf16_s1688gemm_bf16_128x128_tn_align1>(Params)
        void cutlass::Kernel2<cutlass_80_tensorop_bf16_s16816gemm_bf16_256x128_64x3_nn_align8>(Params)
        void cutlass::Kernel<cutlass_80_tensorop_s1688gemm_256x64_16x4_tn_align1>(Params)
        void cutlass::Kernel<cutlass_80_tensorop_s1688gemm_256x64_16x4_tn_align4>(Params)
        ampere_sgemm_128x64_nn
        Cijk_Alik_Bljk_SB_Bias_AS_SAV_UserArgs_MT64x16x32_MI16x16x1_SN
        Cijk_Alik_Bljk_BBS_BH_Bias_HA_S_SAV_UserArgs_MT256x32x64_MI16x16x1_SN
        _matmul_ogs_NNT_bf16xbf16xmxfp4_128x128x128x1_swiglu
        sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc_tilesize128x128x64
        cudnn_infer_volta_scudnn_128x64_relu_medium_nn_v1
        Im3d2Col.kd
        void cudnn::engines_precompiled::nchwToNhwcKernel<__nv_bfloat16>(Params)
        input_transpose_fusion_1
        void at::native::CatArrayBatchedCopy<float, unsigned int, 1, 128, 1>(float*)
        cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16_knob_7
        fmha_cutlassF_f32_aligned_64x64_rf_sm80(PyTorchMemEffAttention::AttentionKernel<float>)
        void paged_attention_ll4mi_QKV_mfma16_kernel<0, __hip_bfloat16>()
        void vllm::reshape_and_cache_flash_kernel<__nv_bfloat16>(__nv_bfloat16 const*)
        void softmax_warp_forward<float, float, float, 10, false, false>(float*)
        void softmax_warp_forward<float, float, float, 10, true, false>(float*)
        void softmax_warp_backward<float, float, float, 10, false, false>(float*)
        void at::native::cunn_SoftMaxForward<8, float, LogSoftMaxForwardEpilogue>(float*)
        void at::native::batch_norm_backward_kernel<c10::BFloat16, float, float, int>()
        void at::native::batch_norm_backward_reduce_channels_last_kernel<4, c10::BFloat16>()
        void at::native::vectorized_elementwise_kernel<4, at::native::FillFunctor<float> >(int)
        void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor<float, 4> >()
        triton_poi_fused__unsafe_view_gelu_2
        triton_red_fused__log_softmax_prepare_softmax_online_view_0
        loop_convert_multiply_fusion
        at::cuda::spin_kernel(long)
        jacobi(float*, float const*, int)
        triton__0d1d2d3d4d";

    #[test]
    fn names_give_classes_and_hints() {
        let rows = NAMES.trim().lines().map(|name| {
            let KernelKind { class, hint } = KernelKind::of_name(name.trim());
            let hint = hint.map(|hint| format!(" ({hint:?})")).unwrap_or_default();
            format!("{}{hint}: {}\n", class.title(), name.trim())
        });
        insta::assert_snapshot!(String::from_iter(rows));
    }

    #[test]
    fn every_pattern_is_in_lower_case() {
        let patterns = KERNELS.iter().map(|row| row.2).chain(OPERATORS.iter().map(|row| row.1));
        for pattern in patterns.flatten() {
            assert_eq!(**pattern, pattern.to_ascii_lowercase());
        }
    }

    #[test]
    fn an_operator_says_what_a_product_or_an_unknown_kernel_is_for() {
        use KernelClass::*;
        let convolution = KernelClass::of_operator("ConvolutionBackward0");
        assert_eq!(MatrixProduct.used_for(convolution), Convolution);
        assert_eq!(LayoutChange.used_for(convolution), LayoutChange);
        assert_eq!(Unknown.used_for(KernelClass::of_operator("aten::mm")), MatrixProduct);
        assert_eq!(Unknown.used_for(KernelClass::of_operator("aten::convert_indices")), Unknown);
    }
}
