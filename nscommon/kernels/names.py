"""Short display names for kernels, such as `elementwise: mul<float>`."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

from nscommon.kernels.classification import KernelClass, find_floating_type, find_kernel_class
from nscommon.kernels.signature import ANONYMOUS, NAME_CACHE_SIZE, Signature, parse_signature

TABLE_NAME_WIDTH = 72

_FUNCTOR_KERNELS = (
    (
        re.compile(r"elementwise_(?:grid_stride_)?kernel|^kernelPointwiseApply|^EigenMetaKernel"),
        "elementwise",
    ),
    (re.compile(r"^reduce_kernel$"), "reduction"),
    (re.compile(r"^multi_tensor_apply_kernel$"), "foreach"),
)
"""Generic kernels that differ only in the functor that they apply, with their display prefix."""
_WORD = re.compile(r"(?<![\w'])[A-Za-z_]\w*+(?!::)")
_GENERIC_IDENTIFIER = re.compile(
    r"_?(?:gpu|cuda)_\w*kernel\w*|[AB]?(?:Unary|Binary)Functor|ReduceOp|func_wrapper_t|OpaqueType"
    r"|\w*TensorList\w*|(?:Unary|Binary|Pointwise|Ternary)Op\w*Functor|Tensor(?:Iterator\w*|Evaluator"
    r"|Map|AssignOp|Cwise\w+Op|)|GpuDevice|MakePointer|\w*OffsetCalculator|[Aa]rray|operator|lambda"
    r"|instance|const|unsigned|signed|int|long|short|char|bool|true|false|void|float|double|complex"
    r"|Half|half|BFloat16|Float8_\w+|T\d+"
)
_AFFIX = re.compile(
    r"^(?:CUDAFunctor(?:OnSelf|OnOther)?_|launch_|direct_|scalar_(?=\w+_op$))"
    r"|(?:_?(?:CUDA|cuda|[Kk]ernel|[Ii]mpl|[Ff]unctor|Ops?|_op|_out|Math|_and_transform))+$"
)
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
_INTEGER = re.compile(r"[<(](?:unsigned )?(long|int|bool|char|short)\b(?! ?\*)")
_INDEX_LAMBDA = re.compile(r"lambda\(int\)[^()]*(?:\(instance 1\)\])?$")
"""ATen wraps a functor in a lambda of the element's index, which is not the element's type."""
_TYPE_NAMES = {"fp32": "float", "fp64": "double", "fp16": "half", "bf16": "bfloat16"}
_NAMESPACE = re.compile(r"\b\w+::")
_BOILERPLATE = re.compile(
    r"_execute_\w+$|_(?:stage\d|warp(?:group)?size)\w+?(?=_ffma|_tensor\d|$)|_aligna\d\w*$"
    r"|(?<=_)tilesize|(?<=\dx\d)_(?:SN|SE)_\w+$"
)
"""Tuning parameters in the names of generated kernels, which go first when room is short."""
_FAMILY = re.compile(rf"^(?:foreach|{'|'.join(KernelClass)}): ")
_RETURN_TYPE = re.compile(r"^(?:void|std::enable_if<[^<>]*(?:<[^<>]*>[^<>]*)*>::type) ")
_SHAPE = re.compile(r"GemmShape<(\d+), ?(\d+), ?(\d+)>")
_TOKEN = re.compile(r"[A-Za-z0-9]+")
_IDENTIFIER = re.compile(r"\w+")


@lru_cache(NAME_CACHE_SIZE)
def shorten_kernel_name(name: str, width: int = TABLE_NAME_WIDTH) -> str:
    """Return a name of at most `width` characters, without return type, namespaces and
    parameters.
    """
    parts = parse_signature(name)
    if not parts.is_cpp:
        return truncate_middle(name, width)
    *namespaces, function = parts.function.split("::")
    if function == "kernel" and namespaces:
        function = f"{namespaces[-1]}::kernel"
    if description := _describe_launched_type(name, parts) or _describe_functor(
        function, parts.arguments
    ):
        return _fit_width(description, width)
    if len(function) > width:
        return truncate_middle(_BOILERPLATE.sub("", function), width)
    if not parts.arguments:
        return function
    with_arguments = f"{function}<{_NAMESPACE.sub('', parts.arguments).replace(' >', '>')}>"
    if len(with_arguments) <= width:
        return with_arguments
    typed = f"{function}<{_find_type_name(parts.arguments) or '…'}>"
    return typed if len(typed) <= width else function


def shorten_kernel_names(names: Iterable[str], width: int = TABLE_NAME_WIDTH) -> dict[str, str]:
    """Map each of `names` to a distinct short name."""
    return make_names_distinct({name: shorten_kernel_name(name, width) for name in names}, width)


def make_names_distinct(shown: dict[str, str], width: int = TABLE_NAME_WIDTH) -> dict[str, str]:
    """Append a distinguishing suffix to each short name that several kernels in `shown` share."""
    groups: dict[str, list[str]] = {}
    for name, text in shown.items():
        groups.setdefault(text, []).append(name)
    taken, distinct = set(groups), dict(shown)
    for text, group in groups.items():
        if len(group) == 1:
            continue
        for number, (name, word) in enumerate(
            zip(group, _find_unique_tokens(group), strict=True), 1
        ):
            suffix = f" ({word})" if 0 < len(word) < width // 2 - 2 else f" #{number}"
            while (candidate := _fit_width(text, width - len(suffix)) + suffix) in taken:
                suffix, number = f" #{number}", number + len(group)
            taken.add(candidate)
            distinct[name] = candidate
    return distinct


def shorten_name(name: object, width: int = TABLE_NAME_WIDTH) -> str:
    """Shorten any name to `width` characters, removing namespaces and casts before
    truncating it.
    """
    text = str(name)
    if len(text) <= width:
        return text
    text = _NAMESPACE.sub("", ANONYMOUS.sub("", _RETURN_TYPE.sub("", text[:4000])))
    text = re.sub(r"\((?:int|bool|unsigned int|long|unsigned long)\)", "", text)
    return text if len(text) <= width else text[: width - 1] + "…"


def truncate_middle(text: str, width: int) -> str:
    """Elide the middle of `text`, because libraries put a kernel's variant at the end of
    its name.
    """
    tail = max(width // 3, 1)
    return text if len(text) <= width else f"{text[: max(width - tail - 1, 0)]}…{text[-tail:]}"


def _fit_width(text: str, width: int) -> str:
    """Shorten `text` to `width`, removing the class prefix before truncating the rest."""
    return truncate_middle(_FAMILY.sub("", text) if len(text) > width else text, width)


def _find_unique_tokens(names: Sequence[str]) -> list[str]:
    """Return, for each name in `names`, its first word that no other name has."""
    tokens = []
    for parts in map(parse_signature, names):
        function = parts.function.rpartition("::")[2]
        if _describe_functor(function, parts.arguments):
            # ATen's plain `elementwise_kernel` is the one for operands that are not contiguous.
            function = "strided" if function == "elementwise_kernel" else function
        name_tokens = [
            *_TOKEN.findall(function),
            *_IDENTIFIER.findall(_NAMESPACE.sub("", parts.arguments)),
        ]
        tokens.append(list(dict.fromkeys(name_tokens)))
    sharing = Counter(word for name_tokens in tokens for word in name_tokens)
    unique = [[word for word in name_tokens if sharing[word] == 1] for name_tokens in tokens]
    return [
        truncate_middle(min(name_tokens, key=str.isdigit, default=""), 18) for name_tokens in unique
    ]


def _describe_launched_type(name: str, parts: Signature) -> str:
    """Return a short name from the type that a generic launcher runs, or ""."""
    if not parts.launched:
        return ""
    *namespaces, worker = parts.launched.split("::")
    if not namespaces:
        return worker
    if worker == "Kernel_traits":
        worker = "_".join(namespaces[-2:])
    shape, element = _SHAPE.search(parts.arguments), _find_type_name(parts.arguments)
    details = ", ".join(filter(None, [element, shape and "x".join(shape.groups())]))
    worker = f"{worker}<{details}>" if details else worker
    kind = find_kernel_class(name)
    return worker if kind is KernelClass.OTHER else f"{kind}: {worker}"


def _describe_functor(function: str, arguments: str) -> str:
    """Return "family: functor<type>" for a kernel that applies a functor, or ""."""
    family = next(
        (family for applier, family in _FUNCTOR_KERNELS if applier.search(function)), None
    )
    if family is None:
        return ""
    tokens = (word[0] for word in _WORD.finditer(arguments))
    functor = next((word for word in tokens if not _GENERIC_IDENTIFIER.fullmatch(word)), None)
    if functor is None:
        return ""
    if "scatter_gather" in function:
        family, functor = "memory", "scatter_gather"
    elif function.startswith("index_"):
        family = "memory"
    functor = _CAMEL_CASE_BOUNDARY.sub("_", _AFFIX.sub("", functor) or functor).lower().strip("_")
    element = _find_type_name(arguments)
    return f"{family}: {functor}<{element}>" if element else f"{family}: {functor}"


def _find_type_name(arguments: str) -> str:
    """Return the floating-point, else the integer, type in `arguments`, or ""."""
    if floating := find_floating_type(arguments):
        return _TYPE_NAMES.get(floating, floating)
    integer = _INTEGER.search(_INDEX_LAMBDA.sub("", arguments))
    return integer[1] if integer else ""
