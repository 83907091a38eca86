import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nsysan
from nscommon.errors import ProfileError
from nscommon.kernels import (
    classification,
    classify_kernel,
    detect_framework,
    find_kernel_class,
    shorten_kernel_name,
    shorten_kernel_names,
)
from nscommon.patterns import find_matching_kernels
from tests import resources
from tests.support.builder import NsysTrace

ATEN = "void at::native::"
MUL = (
    "at::native::BinaryFunctor<float, float, float, at::native::binary_internal::MulFunctor<float>>"
)
VECTORIZED_MUL = (
    f"{ATEN}vectorized_elementwise_kernel<(int)4, {MUL}, std::array<char *, 3>>(int, T2)"
)
STRIDED_MUL = (
    f"{ATEN}elementwise_kernel<128, 2, at::native::gpu_kernel_impl_nocast<{MUL}>>(int, T3)"
)
SIMT = "void cutlass::Kernel2<cutlass_80_simt_sgemm_128x128_8x4_nn_align1>(T1::Params)"

# name, class, tensor cores, input type, library
KNOWN = """
volta_sgemm_128x64_nn matmul no fp32 cublas
volta_fp16_sgemm_fp16_128x64_tn matmul no fp16 cublas
turing_fp16_s1688gemm_fp16_128x128_ldg8_f2f_tn matmul yes fp16 cublas
volta_h884gemm_256x128_ldg8_nn matmul yes fp16 cublas
ampere_bf16_s16816gemm_bf16_128x64_ldg8_f2f_stages_64x4_tn matmul yes bf16 cublas
ampere_dgemm_128x64_nn matmul unknown fp64 cublas
cutlass::Kernel<cutlass_80_tensorop_d884gemm_64x32_16x4_nn_align1> matmul yes fp64 cutlass
cutlass::Kernel2<cutlass_80_tensorop_s1688gemm_256x128_16x3_nt_align4> matmul yes tf32 cutlass
cutlass::Kernel<cutlass_80_tensorop_i16832gemm_s8_128x64_128x3_tn_align16> matmul yes int8 cutlass
cutlass3x_sm100_simt_sgemm_f32_f32_f32_f32_f32_64x64x16_1x1x1_3_tnn_align1 matmul no fp32 cutlass
sm80_xmma_gemm_f32f32_f32f32_f32_nn_n_tilesize256x128x8_stage3_ffma_aligna4 matmul no fp32 cublas
sm90_xmma_gemm_f32f32_tf32f32_f32_nn_n_tilesize128x128x32_warpgroupsize1x1x1 matmul yes tf32 cublas
nvjet_sm100_qqtst_128x256_128x6_2x1_2cta_v_bz_bias_TNT matmul yes fp8 cublas
nvjet_hsh_128x256_64x4_2x1_v_bz_coopA_NNT matmul yes fp16 cublas
Cijk_Ailk_Bljk_BBS_BH_MT128x128x64_MI16x16x16x1_SN matmul yes bf16 rocm
my_sgemm_tiled matmul unknown fp32 -
triton_tem_fused_addmm_3 matmul unknown - inductor
gemm_fusion_dot_12 matmul unknown - xla
volta_scudnn_128x64_relu_medium_nn_v1 convolution no fp32 cudnn
turing_h1688cudnn_128x128_ldg8_relu_exp_small_nhwc_tn_v1 convolution yes fp16 cudnn
flash::flash_fwd_kernel<Traits<64,cutlass::half_t>> attention yes fp16 flash_attention
vllm::paged_attention_v1_kernel<float,128> attention unknown fp32 -
triton_poi_fused_addmm_convolution_gelu_4 elementwise no - inductor
triton_red_fused_native_layer_norm_1 normalization no - inductor
triton_per_fused_sum_0 reduction no - inductor
loop_add_fusion_3 elementwise no - xla
input_reduce_fusion reduction no - xla
AddV2_GPU_DT_FLOAT_DT_FLOAT_kernel elementwise no - tensorflow
cub::DeviceRadixSortOnesweepKernel<int> reduction no - cub
fbgemm_gpu::permute_2D_data_kernel<int> memory no - -
ncclDevKernel_AllGather_RING_LL communication no - nccl
rccl_main_kernel communication no - rocm
vllm::cross_device_reduce_2stage<__half,4> communication no fp16 -
deep_ep::intranode::dispatch<4,768> communication no - -
tensorrt_llm::kernels::twoShotAllReduceKernel<half,8> communication no fp16 -
nvshmemi_proxy_rma_entrypoint communication no - -
mscclpp::allreduce7<int> communication no - -
dpsk::ep::internode::combine<8> communication no - -
fused_all_gather_kernel communication no - -
triton_poi_fused_all_reduce_mul_0 elementwise no - inductor
triton_red_fused_one_shot_all_reduce_sum_2 reduction no - inductor
small_reduce_kernel reduction no - -
block_all_reduce_sum_kernel reduction no - -
_5x_cudnn_volta_scudnn_128x64_relu_medium_nn_v1 convolution no fp32 cudnn
cutlass3x_sm100_bstensorop_s256x256x64gemm_block_scaled_ue4m3xf4_ue4m3xf4 matmul yes fp4 cutlass
stencil other unknown - -
convert_format other unknown - -
"""


@pytest.mark.parametrize("line", KNOWN.strip().splitlines())
def test_library_kernel_names_are_classified(line):
    name, *expected = line.split()
    traits = classify_kernel(name)
    actual = traits.kernel_class, traits.tensor_cores, traits.input_type, traits.library
    assert [value or "-" for value in actual] == expected


def test_only_eligible_kernels_are_flagged_for_not_using_tensor_cores():
    assert classify_kernel(SIMT).misses_tensor_cores
    for name in (
        "void cublasLt::splitKreduce_kernel<32, 16, int, float>(float const*)",
        "void gemv2T_kernel_val<int, int, float>(float)",
        "std::enable_if<!T7, void>::type internal::gemvx::kernel<int, int, float>(T13)",
        "my_sgemm(float *)",
        VECTORIZED_MUL,
    ):
        assert not classify_kernel(name).misses_tensor_cores, name


def test_a_functor_or_parameter_does_not_decide_the_class():
    assert find_kernel_class("void step<GemmLike>(ncclComm *, AttentionParams)") == "other"


def test_the_framework_comes_from_its_own_kernels():
    assert detect_framework([SIMT, "pytorch_kernel", "jax_step"]) is None
    assert detect_framework([SIMT, VECTORIZED_MUL]) == "pytorch"
    assert detect_framework(["loop_add_fusion"]) == "jax"
    assert (
        detect_framework(["loop_add_fusion", "void tensorflow::BiasNCHWKernel<float>()"])
        == "tensorflow"
    )


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        (VECTORIZED_MUL, "elementwise: mul<float>"),
        (SIMT, "cutlass_80_simt_sgemm_128x128_8x4_nn_align1"),
        (
            f"{ATEN}reduce_kernel<512, 1, at::native::ReduceOp<c10::Half, "
            "at::native::MeanOps<c10::Half, float>, unsigned int>>(T3)",
            "reduction: mean<half>",
        ),
        (
            f"{ATEN}unrolled_elementwise_kernel<at::native::direct_copy_kernel_cuda(at::Tensor"
            "IteratorBase&)::{lambda()#3}::operator()() const::{lambda(c10::BFloat16)#1}>(int)",
            "elementwise: copy<bfloat16>",
        ),
        (
            "_ZN7cutlass6KernelINS_4conv6kernel23ImplicitGemmConvolutionINS_6half_tELi4EEEEEvT_",
            "convolution: ImplicitGemmConvolution<half>",
        ),
        ("void gather<(int)0>(float *, int)", "gather<0>"),
        ("[CUDA memset]", "[CUDA memset]"),
    ],
)
def test_a_kernel_is_shown_by_its_short_name(name, shown):
    assert shorten_kernel_name(name) == shown


def test_equal_short_names_get_distinct_suffixes():
    assert list(shorten_kernel_names([VECTORIZED_MUL, STRIDED_MUL]).values()) == [
        "elementwise: mul<float> (vectorized)",
        "elementwise: mul<float> (strided)",
    ]


def test_the_class_prefix_is_removed_before_the_functor_is_truncated():
    assert shorten_kernel_name(VECTORIZED_MUL, 16) == "mul<float>"
    shown = shorten_kernel_names([VECTORIZED_MUL, STRIDED_MUL], 16)
    assert list(shown.values()) == ["mul<float> #1", "mul<float> #2"]


def test_a_pattern_may_be_the_name_that_is_shown():
    assert find_matching_kernels([SIMT, VECTORIZED_MUL], "elementwise: mul*") == [VECTORIZED_MUL]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["utilization", "idle", "launches", "ranges", "summary"])
def test_pages_show_the_short_name_and_json_the_full_name(run, tmp_path, command):
    trace = NsysTrace(tmp_path)
    trace.add_range("phase", 0, 9000)
    trace.add_kernel(100, 3000, VECTORIZED_MUL, launch=(0, 50))
    trace.add_kernel(8000, 9000, SIMT, launch=(7900, 7950))
    path, page = trace.save(), tmp_path / "page.html"
    text = run("nsysan", command, path, "--html", page).out
    html = re.sub(r'title="[^"]*"', "", page.read_text())
    assert "mul<float>" in text and "elementwise: mul&lt;float&gt;" in html
    everything = text + html + run("nsysan", command, path, "--format", "markdown").out
    assert "Kernel2" not in everything and "elementwise_kernel" not in everything
    assert VECTORIZED_MUL in run("nsysan", command, path, "--format", "json").out


@pytest.mark.slow
@given(st.lists(st.text("ab_Z1<>():, #", max_size=90), unique=True), st.integers(16, 80))
def test_any_names_stay_distinct_and_within_the_width(names, width):
    shown = shorten_kernel_names(names, width)
    assert len(set(shown.values())) == len(names)
    assert all(len(text) <= width for text in shown.values())
    assert all(classify_kernel(name) for name in names)


@pytest.fixture
def set_user_patterns(tmp_path, monkeypatch):
    def clear_caches():
        for cached in (
            classification.load_patterns,
            classification._match_property,
            classify_kernel,
            shorten_kernel_name,
        ):
            cached.cache_clear()

    monkeypatch.setenv(classification.PATTERNS_VARIABLE, str(tmp_path / "patterns.txt"))
    clear_caches()
    yield tmp_path / "patterns.txt"
    clear_caches()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_users_patterns_come_first(set_user_patterns, encoding):
    set_user_patterns.write_text("# ours\r\nclass\tcommunication  ^halo_copy\r\n", encoding)
    assert find_kernel_class("halo_copy(float *)") == "communication"
    assert find_kernel_class("tile_copy(float *)") == "memory"


@pytest.mark.parametrize(
    "line", ["class matmul", "kind matmul x", "class gemm x", "class matmul ("]
)
def test_a_bad_pattern_names_its_line(set_user_patterns, line):
    set_user_patterns.write_text(f"\n{line}\n")
    with pytest.raises(ProfileError, match=re.escape(set_user_patterns.name) + ".*line 2"):
        find_kernel_class("x")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    resources.list_shared_paths("profiles/clinic/*.xz", "public/jobs/ddp_*", "public/jobs/fsdp_*"),
)
def test_few_kernels_of_a_real_model_are_unclassified(name):
    kernels = nsysan.load(resources.get_shared_path(name)).frame("kernels", "name", "duration_ns")
    other = kernels["name"].map(find_kernel_class).astype(str) == "other"
    assert kernels["duration_ns"][other].sum() < 0.1 * kernels["duration_ns"].sum()


def test_a_numba_kernel_loses_its_abi_tag():
    assert shorten_kernel_name("cudapy::__main__::add[abi:v1,cw51cXTL](Array<float, 1>)") == "add"
