"""Splitting a timm model into stages, at tensors of its `torch.fx` graph that nothing bypasses."""

import math
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from timm import layers as timm_layers
from torch import Tensor, fx, nn

from evolens.core.errors import EvolensError
from evolens.nets.backbones.base import Stage

# Stages per resolution, by the number of resolutions. With five, it is EfficientNet's layout.
_STAGE_COUNTS = {1: [7], 2: [3, 4], 3: [3, 2, 2], 4: [2, 1, 2, 2], 5: [1, 1, 1, 2, 2]}
_MIN_DISTINCT_LEVELS = 4


class _Layout(NamedTuple):
    """How a tensor holds a feature map: as NCHW, or channels-last as NHWC or a token sequence."""

    channels: int
    grid_size: tuple[int, int]
    channels_last: bool


class TracedStage(Stage):
    """A subgraph of a timm model. A token sequence has shape `(batch_size, channels, tokens)`."""

    def __init__(self, layers: fx.GraphModule, layout: _Layout, input_channels_last: bool) -> None:
        super().__init__()
        self.layers, self.input_channels_last = layers, input_channels_last
        self.channels, self.grid_size, self.channels_last = layout

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.layers(x.movedim(1, x.ndim - 1) if self.input_channels_last else x)
        return output.movedim(output.ndim - 1, 1) if self.channels_last else output

    def to_feature_map(self, output: Tensor) -> Tensor:
        if not self.channels_last:
            return output
        # Class and register tokens come first. Without the norm, a few tokens of very large
        # magnitude would be the peak of every image.
        patches = output.flatten(2).transpose(1, 2)[:, -math.prod(self.grid_size) :]
        patches = F.layer_norm(patches, [self.channels])
        return patches.reshape(-1, *self.grid_size, self.channels).permute(0, 3, 1, 2)

    def load_weights_from(self, source: Stage) -> None:
        assert isinstance(source, TracedStage)
        weights, buffers = source.state_dict(), dict(self.named_buffers())
        for key, tensor in self.state_dict().items():
            if tensor.shape == weights[key].shape:
                continue
            if key in buffers:  # computed from the input size
                weights[key] = tensor
            elif key.endswith("pos_embed") and tensor.ndim == 3:
                prefix_count = tensor.shape[1] - math.prod(self.grid_size)
                weights[key] = timm_layers.resample_abs_pos_embed(
                    weights[key], list(self.grid_size), list(source.grid_size), prefix_count
                )
            else:
                raise EvolensError(
                    f"the teacher's input cannot be reduced, since the shape of {key} depends on "
                    "it: raise the limit, or train the teacher at a smaller --data.size"
                )
        self.load_state_dict(weights)


class _BlockTracer(fx.Tracer):
    """Traces through containers of blocks, and records the module that returned each node."""

    def __init__(self) -> None:
        super().__init__(autowrap_functions=tuple(timm_layers.get_notrace_functions()))
        self.producers: dict[fx.Node, nn.Module] = {}

    def is_leaf_module(self, module: nn.Module, module_qualified_name: str) -> bool:
        is_sequence = type(module).forward is nn.Sequential.forward
        is_stage = hasattr(module, "blocks") or "Stage" in type(module).__name__
        return not (is_sequence or is_stage) or timm_layers.is_notrace_module(type(module))

    def call_module(self, module: nn.Module, forward: Callable[..., Any], *args: Any) -> Any:
        output = super().call_module(module, forward, *args)
        if isinstance(output, fx.Proxy):
            self.producers.setdefault(output.node, module)
        return output


def split_into_stages(
    root: nn.Module, model: Any, size: tuple[int, int], model_size: tuple[int, int]
) -> list[Stage]:
    """Split `root` into seven stages that share its parameters, or raise `ValueError`.

    Args:
        root: Takes images of `size`, (height, width), and runs `model` on them at `model_size`.
        model: A timm model, in eval mode.
    """
    if hasattr(model, "unroll"):
        raise ValueError("its tokens are not in raster order")
    tracer = _BlockTracer()
    graph = tracer.trace(root)
    interpreter = fx.Interpreter(root, garbage_collect_values=False, graph=graph)
    interpreter.extra_traceback = False
    with torch.no_grad():
        interpreter.run(torch.zeros(1, 3, *size))
    values = interpreter.env
    _inline_grid_sizes(graph, values)
    layouts = {
        node: layout
        for node, module in tracer.producers.items()
        # A bare convolution or norm is followed by an activation, which may work in place.
        if (any(True for _ in module.children()) or not _has_parameters(module))
        and (layout := _infer_layout(values[node], model, model_size))
    }
    input_node = next(iter(graph.nodes))
    last_node = max(layouts, default=input_node)  # nodes compare by execution order
    layouts = {n: layouts[n] for n in layouts if input_node not in _find_ancestors(last_node, n)}
    boundaries = _select_boundaries(layouts, tracer.producers)
    if (level_count := len(set(boundaries))) < _MIN_DISTINCT_LEVELS:
        raise ValueError(f"it is no sequence of blocks: found {level_count} feature levels")
    return [
        TracedStage(
            _extract_subgraph(root, start, end),
            layouts[end],
            input_channels_last=start in layouts and layouts[start].channels_last,
        )
        for start, end in zip([input_node, *boundaries], boundaries, strict=False)
    ]


def _inline_grid_sizes(graph: fx.Graph, values: dict[fx.Node, Any]) -> None:
    """Replace the (rows, columns) that some models pass from block to block by constants."""

    def inline(node: fx.Node) -> Any:
        value = values[node]
        is_pair = type(value) is tuple and [type(item) for item in value] == [int, int]
        return value if is_pair else node

    for node in graph.nodes:
        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), inline)


def _select_boundaries(
    layouts: dict[fx.Node, _Layout], producers: dict[fx.Node, nn.Module]
) -> list[fx.Node]:
    """Select each stage's last node, evenly among the blocks of each resolution."""
    groups = [list(nodes) for _, nodes in groupby(layouts, lambda node: layouts[node].grid_size)]
    boundaries = []
    for nodes, count in zip(groups[-5:], _STAGE_COUNTS.get(min(5, len(groups)), []), strict=True):
        blocks = [node for node in nodes if any(map(_has_parameters, producers[node].children()))]
        ends = blocks or nodes
        boundaries += [ends[math.ceil(len(ends) * (i + 1) / count) - 1] for i in range(count)]
    return boundaries


def _infer_layout(value: object, model: Any, size: tuple[int, int]) -> _Layout | None:
    """Match the shape of `value` with the model's declared strides and channel counts."""
    shape = tuple(getattr(value, "shape", ()))[1:]
    prefix_counts = 0, getattr(model, "num_prefix_tokens", 0)  # some models add these late
    strides = [info["reduction"] for info in model.feature_info]
    grid_sizes = [(math.ceil(size[0] / stride), math.ceil(size[1] / stride)) for stride in strides]
    # If a shape matches both orders, the declared one applies.
    may_be_nhwc = shape[1:] not in grid_sizes or getattr(model, "output_fmt", None) == "NHWC"
    for info, grid_size in zip(model.feature_info, grid_sizes, strict=True):
        is_tokens = shape in [(n + math.prod(grid_size), info["num_chs"]) for n in prefix_counts]
        if is_tokens or (may_be_nhwc and shape == (*grid_size, info["num_chs"])):
            return _Layout(info["num_chs"], grid_size, channels_last=True)
    return _Layout(shape[0], shape[1:], channels_last=False) if len(shape) == 3 else None


def _find_ancestors(end: fx.Node, start: fx.Node) -> set[fx.Node]:
    """Return `end` and the nodes needed to compute it if the value of `start` is known."""
    ancestors, stack = set(), [end]
    while stack:
        if (node := stack.pop()) is not start and node not in ancestors:
            ancestors.add(node)
            stack += node.all_input_nodes
    return ancestors


def _extract_subgraph(root: nn.Module, start: fx.Node, end: fx.Node) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {start: graph.placeholder("x")}
    for node in sorted(_find_ancestors(end, start)):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[end])
    return fx.GraphModule(root, graph)


def _has_parameters(module: nn.Module) -> bool:
    return any(True for _ in module.parameters())
