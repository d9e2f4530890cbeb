//! What a kernel does, in the words of someone who writes models, as far as its name tells.

/// Each with parts of names, in lower case. The first match counts, so specific ones come first.
const ROLES: &[(&str, &[&str])] = &[
    ("communication between GPUs", &["nccl", "nvshmem"]),
    ("attention", &["flash", "fmha", "sdpa", "attention", "attn"]),
    (OPTIMIZER, &["multi_tensor_apply", "adam", "optimizer"]),
    ("torch.compile's fused code", &["triton_"]),
    (LOSS, &["softmax", "nll_loss", "cross_entropy"]),
    ("embedding", &["embedding"]),
    (
        "convolution",
        &[
            "fprop",
            "dgrad",
            "wgrad",
            "conv2d",
            "conv3d",
            "convolve",
            "conv_",
            "winograd",
            "nchwtonhwc",
            "nhwctonchw",
        ],
    ),
    ("recurrent layer", &["lstm", "gru_", "rnn"]),
    (
        "matrix multiplication",
        &["gemm", "gemv", "nvjet", "matmul", "splitk"],
    ),
    (
        "normalization",
        &[
            "layer_norm",
            "layernorm",
            "batch_norm",
            "bn_fw",
            "bn_bw",
            "rms_norm",
            "rmsnorm",
            "groupnorm",
            "group_norm",
        ],
    ),
    (
        "pooling",
        &["max_pool", "avg_pool", "average_pool", "pooling"],
    ),
    ("dropout", &["dropout"]),
    ("random numbers", &["distribution_", "curand"]),
    (
        "activation function",
        &[
            "gelu",
            "silu",
            "relu",
            "sigmoid",
            "tanh",
            "threshold",
            "clamp",
        ],
    ),
    ("concatenation", &["catarray"]),
    ("indexing", &["index", "gather", "scatter"]),
    ("sorting", &["sort", "topk"]),
    ("copy or cast", &["copy_kernel"]),
    ("filling", &["fillfunctor"]),
    ("reduction", &["reduce", "devicescan"]),
    ("elementwise arithmetic", &["elementwise"]),
];

/// The role of the kernels that update many parameters at once.
pub const OPTIMIZER: &str = "optimizer step";
/// That of the kernels that work on logits, and on attention that is not fused.
pub const LOSS: &str = "softmax or loss";

/// `None` for a name, mangled or not, that shows none.
pub fn role_of(kernel: &str) -> Option<&'static str> {
    let name = kernel.to_ascii_lowercase();
    let is_named = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
    let (role, _) = ROLES.iter().find(|(_, parts)| is_named(parts))?;
    Some(role)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_part_of_a_name_decides() {
        for (name, role) in [
            ("sm90_xmma_wgrad_implicit_gemm_f32", "convolution"),
            ("sm90_xmma_gemm_f32f32_tn", "matrix multiplication"),
            ("cudnn_sdpa_sm90_flash_fprop_wgmma", "attention"),
            ("_ZN2at6native25multi_tensor_apply_kernelI", OPTIMIZER),
            ("_ZN2at6native20cunn_SoftMaxBackwardILi4E", LOSS),
            (
                "_ZN2at18elementwise_kernelIZ18GeluCUDAKernel",
                "activation function",
            ),
            (
                "_ZN2at18elementwise_kernelI15CUDAFunctor_add",
                "elementwise arithmetic",
            ),
        ] {
            assert_eq!(role_of(name), Some(role), "{name}");
        }
        assert_eq!(role_of("convert_units"), None);
    }
}
