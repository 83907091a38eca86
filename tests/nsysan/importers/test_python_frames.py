"""Which Python frames count as the user's own code."""

import pytest

import nsysan
from tests.support.small_traces import ADD, TorchTrace


@pytest.mark.parametrize(
    ("entry", "path", "package"),
    [
        ("train.py", "model.py", None),
        ("train.py", "models/resnet.py", None),
        ("train.py", "kornia/filters/gaussian.py", "kornia"),
        ("train.py", "ultralytics/nn/tasks.py", "ultralytics"),
        ("train.py", "typing_extensions.py", "typing_extensions"),
        ("train.py", "/usr/lib/python3.12/json/decoder.py", "json"),
        ("train.py", "/home/ray/project/model.py", None),
        ("train.py", "/workspace/build/checkout/vllm/attention/layer.py", "vllm"),
        ("detector/train.py", "detector/heads/box.py", None),
        ("vllm/entrypoints/cli.py", "triton_kernels/matmul.py", "triton_kernels"),
        ("/home/ada/timm/train.py", "/home/ada/timm/model.py", None),
    ],
)
def test_a_package_is_a_library_unless_it_belongs_to_the_project(tmp_path, entry, path, package):
    trace = TorchTrace()
    with (
        trace.open_span("runpy.py(86): _run_code", "python_function"),
        trace.open_span(f"{entry}(1): <module>", "python_function"),
        trace.open_span(f"{path}(20): forward", "python_function"),
    ):
        trace.add_kernel(ADD, 10)
    frames = nsysan.load(trace.write(tmp_path / "trace")).frame("python_frames")
    packages = frames.set_index("name")["package"].astype(object).fillna("")
    assert packages["forward"] == (package or "")
