"""What jdnn needs to know of a framework: how to list the arrays of its modules, and how to replace them."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jdnn.compiler.accelerate import compiled_call, dotted, is_tensor
from jdnn.compiler.compiler import Compiler
from jdnn.compiler.pipeline import PASSES
from jdnn.compiler.storage import Storage, is_frozen
from jdnn.conversion.recipes import Use
from jdnn.frameworks.conversions import Conversion
from jdnn.holders.folding import Folding
from jdnn.primitives.storage_gradients import without_storage_gradient
from jdnn.tensor import Tensor

Path = tuple[str, ...]

IMAGE_SIZE = 1024
"""The extent of each spatial axis of a convolution's example, which is never computed."""


def _call(module: Any, *inputs: Any) -> Any:
    return module(*inputs)


class Matrices(NamedTuple):
    """How a layer whose call is one product or look-up holds its weights.

    Attributes:
        folding: How they become what `prepack` is given, if they are not that already.
        op: As in `prepack`.
        rank: The number of last axes that `prepack` is given; any before them are mapped over.
    """

    folding: Folding | None = None
    op: str = "matmul"
    rank: int = 2


class Example(NamedTuple):
    """A call that shows how a layer uses its weights.

    Attributes:
        weights: The attributes that hold them.
        rank: That of one layer's weights; any axes before are a stack of layers.
        inputs: Gives the outlines of the arguments, for the type of the weights.
        call: Takes the layer and those arguments.
        kind: "linear", or "embedding" for a table, which is converted only on request.
        matrices: How it holds them. If None, `jdnn.convert` lays codes out, and floats stay plain arrays.
        is_stock: Whether the layer is known to compute just that product, and so needs no trace.
    """

    weights: tuple[str, ...]
    rank: int
    inputs: Callable[[Any], Sequence[Any]]
    call: Callable[..., Any] = _call
    kind: str = "linear"
    matrices: Matrices | None = None
    is_stock: bool = False


def shaped(*shapes: Sequence[int]) -> Callable[[Any], Sequence[Any]]:
    """`Example.inputs`, for arguments of these shapes."""
    return lambda dtype: [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def accelerated(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`jdnn.accelerate` for a pure function of a layer, whose packed floats have a gradient in their layout."""

    def stored(path: Any, x: Any) -> Any:
        if not is_tensor(x):
            return x
        return Storage.of(without_storage_gradient(x) if is_frozen(x) else x, dotted(path[1:]))

    def call(*args: Any) -> Any:
        keyed, tree = jax.tree.flatten_with_path(args, is_leaf=is_tensor)
        leaves = [stored(path, x) for path, x in keyed]
        return compiled_call(Compiler(PASSES), lambda leaves: fn(*jax.tree.unflatten(tree, leaves)), leaves)

    return call


class Site(NamedTuple):
    """One place where a model holds an array.

    Attributes:
        path: From the model.
        nodes: The one before each step of the path.
        depth: The position among them of the nearest module that is no container; -1 if there is none.
    """

    path: Path
    nodes: tuple[Any, ...]
    depth: int
    holder: Any

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def module(self) -> Any:
        return self.nodes[self.depth] if self.depth >= 0 else None

    @property
    def attribute(self) -> str:
        """The path from the module."""
        return ".".join(self.path[max(self.depth, 0) :])


class Framework(abc.ABC):
    """A model is a tree of nodes. Its leaves are holders: what the framework keeps one array or `Tensor` in."""

    normalizers: tuple[type, ...]
    """The modules that compute new weights for the layer below them."""

    @abc.abstractmethod
    def is_holder(self, node: Any) -> bool: ...

    @abc.abstractmethod
    def is_module(self, node: Any) -> bool:
        """Whether `node` is a module, and no mere container."""

    @abc.abstractmethod
    def is_parameter(self, holder: Any) -> bool:
        """Whether it may be converted, if a module of the user's multiplies by it."""

    @abc.abstractmethod
    def value(self, holder: Any) -> Any:
        """The array or the `Tensor`. Converted weights may be folded into matrices."""

    def folding(self, holder: Any) -> Folding | None:
        """How `value` was folded, if it was."""
        return None

    @abc.abstractmethod
    def identity(self, holder: Any) -> int:
        """The same for holders that are tied."""

    @abc.abstractmethod
    def example(self, module: Any) -> Example | None:
        """If `module` is one of the framework's layers with weights."""

    @abc.abstractmethod
    def opened(self, model: Any) -> tuple[Any, list[Use]]:
        """A copy of `model` that shows its ties, and any uses of arrays that it still does not show."""

    @abc.abstractmethod
    def swapped(
        self, opened: Any, values: Mapping[int, Any], conversions: Mapping[int, Conversion], is_whole: bool
    ) -> Any:
        """The model, with new `values` by their holder's identity, and with modules converted, by their `id`.

        A value is an array, or a `Packed` of floats or of codes.
        A plain linear layer becomes jdnn's `Linear`, unless the model `is_whole` under `accelerate`, which fuses more.
        """

    @abc.abstractmethod
    def arrays(self, model: Any) -> dict[str, Any]:
        """The value of each holder, by one of its paths."""

    @abc.abstractmethod
    def with_arrays(self, model: Any, values: Mapping[str, Any]) -> Any:
        """A copy of `model`, with a new object for each module, whose holders at these paths have other `value`s."""

    def children(self, node: Any) -> list[tuple[str, Any]]:
        leaves = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
        return [(dotted(keys), child) for keys, child in leaves if keys]

    def sites(self, node: Any, path: Path = (), nodes: tuple[Any, ...] = (), depth: int = -1) -> Iterator[Site]:
        """Each holder below `node`. A shared one comes once for each path."""
        if self.is_holder(node):
            yield Site(path, nodes, depth, node)
        elif not any(node is above for above in nodes):
            depth = len(nodes) if self.is_module(node) else depth
            for name, child in self.children(node):
                yield from self.sites(child, (*path, name), (*nodes, node), depth)

    def tensors(self, model: Any, but: type | None = None) -> dict[str, Tensor]:
        """The converted weights in `model` by path, `but` for those in modules of that class."""
        sites = [site for site in self.sites(model) if getattr(site.module, "jdnn_conversion", None) is not None]
        sites = [site for site in sites if type(site.module) is not but]
        values: dict[int, dict[str, Any]] = {}
        for site in sites:
            values.setdefault(id(site.module), {})[site.attribute] = self.value(site.holder)
        found = {s.name: s.module.jdnn_conversion.tensor(s.attribute, values[id(s.module)]) for s in sites}
        return {path: t for path, t in found.items() if t is not None}

    def unconverted(self, model: Any, arrays: Mapping[str, Any]) -> Any:
        """A copy of `model` with these `arrays`. It and their modules compute as they did before `convert`."""
        model = self.with_arrays(model, arrays)
        for module in [model, *(site.module for site in self.sites(model) if site.name in arrays)]:
            if getattr(module, "jdnn_conversion", None) is not None:
                object.__setattr__(module, "jdnn_conversion", None)
        return model

    def normalizer(self, site: Site) -> Any:
        """The module above `site` that computes new weights from those there, if any."""
        return next((node for node in site.nodes if isinstance(node, self.normalizers)), None)
