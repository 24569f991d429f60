"""`convert`, `state` and `restore`, for any framework that can list its layers and swap them."""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from jdnn.frameworks import states
from jdnn.frameworks.folding import Folding
from jdnn.frameworks.readers import Readers
from jdnn.layouts import Layout
from jdnn.ops.prepack import prepack
from jdnn.ops.quantization import dequantize
from jdnn.rewrite.recipes import Use, dotted, is_frozen, recipes
from jdnn.tensor import Tensor, pack

SUBCLASS = "a subclass may compute something else"
WINDOW = "jdnn computes a convolution only if it is 1x1, in one group"
TRANSPOSED = "jdnn has no transposed convolution"


class Role(NamedTuple):
    """How a layer uses its weights.

    Attributes:
        attribute: The name under which it holds them.
        kind: "linear" or "embedding".
        op: As in `prepack`.
        rank: The number of last axes that `prepack` is given; any before them are mapped over.
        folding: How the weights become what `prepack` is given, if they are not that already.
        obstacle: Why the layer cannot be converted, if it cannot.
        may_be_plain: Whether a converted model's checkpoint may hold them as a plain array, as those of jdnn 0.1 do.
    """

    attribute: str
    kind: str = "linear"
    op: str = "matmul"
    rank: int = 2
    folding: Folding | None = None
    obstacle: str | None = None
    may_be_plain: bool = False

    def fold(self, weights: Any) -> Any:
        """The values of the layer's weights, plain or packed, as `prepack` takes them."""
        if isinstance(weights, Tensor):
            return dequantize(weights)
        return weights if self.folding is None else self.folding.fold(weights)

    def unfold(self, weights: Tensor) -> jax.Array:
        return dequantize(weights) if self.folding is None else self.folding.unfold(dequantize(weights))


class Site(NamedTuple):
    """A layer's weights, an array or a `Tensor`, at one of their paths."""

    path: str
    identity: int
    weights: Any
    role: Role


class Framework(abc.ABC):
    """A model is a tree of nodes. Its leaves are holders: what the framework keeps one array or `Tensor` in."""

    @abc.abstractmethod
    def is_holder(self, node: Any) -> bool: ...

    @abc.abstractmethod
    def is_container(self, node: Any) -> bool:
        """Whether code reaches the children of `node` without naming them, as it does those of a list."""

    @abc.abstractmethod
    def value(self, holder: Any) -> Any:
        """The array or the `Tensor`."""

    @abc.abstractmethod
    def identity(self, holder: Any) -> int:
        """The same for holders that are tied."""

    @abc.abstractmethod
    def role(self, node: Any) -> Role | None:
        """How `node` uses its weights, if it is a layer that computes a product or looks rows up."""

    @abc.abstractmethod
    def readers(self) -> Readers: ...

    @abc.abstractmethod
    def opened(self, model: Any) -> tuple[Any, list[Use]]:
        """A copy of `model` that shows its ties, and any uses of arrays that it still does not show."""

    @abc.abstractmethod
    def swapped(self, opened: Any, weights: Mapping[int, Any]) -> Any:
        """The model, with jdnn's layer and the new weights wherever `weights` has some for a holder's identity."""

    @abc.abstractmethod
    def arrays(self, model: Any) -> dict[str, Any]:
        """The value of each holder, by one of its paths."""

    @abc.abstractmethod
    def with_arrays(self, model: Any, values: Mapping[str, Any]) -> Any:
        """A copy of `model` with other values, of the same formats, at these paths."""

    def children(self, node: Any) -> list[tuple[str, Any]]:
        leaves = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
        return [(dotted(keys), child) for keys, child in leaves]

    def convert(self, model: Any, overrides: Mapping[str, Any] | None, platform: str | None, **defaults: Any) -> Any:
        model, sites, uses = self._survey(model)
        chosen = recipes(uses, overrides, **defaults)

        def packed(site: Site) -> Tensor:
            role, recipe = site.role, chosen[site.identity]
            t = states.apply(lambda w: recipe.apply(role.fold(w), role.op, platform, role.rank), site.weights)
            return t if is_frozen(t) else _trainable(t)

        first = {site.identity: site for site in reversed(sites)}
        return self.swapped(model, {identity: packed(first[identity]) for identity in chosen})

    def state(self, model: Any) -> dict[str, Any]:
        return {path: states.storable(value) for path, value in self.arrays(model).items()}

    def restore(self, model: Any, state: Mapping[str, Any]) -> Any:
        own = self.arrays(model)
        states.check_paths(state, own)
        alike = [path for path in own if isinstance(state[path], Tensor) == isinstance(own[path], Tensor)]
        model = self.with_arrays(model, {path: _like(state, path, own[path]) for path in alike})
        if len(alike) == len(own):
            return model
        return self._adopt(model, state, {path: own[path] for path in own.keys() - set(alike)})

    def _adopt(self, model: Any, state: Mapping[str, Any], own: dict[str, Any]) -> Any:
        """Restores the weights that only one of the model and the state has packed, as the state has them."""
        model, sites, uses = self._survey(model)
        by_path = {site.path: site for site in sites}
        unconvertible = {use.weights for use in uses if use.kind == "other"}
        may_be_plain = {site.identity for site in sites if site.role.may_be_plain}
        swaps, unpacked, laid_out = {}, {}, {}
        for path, target in sorted(own.items()):
            saved, site = state[path], by_path.get(path)
            if site is None or (isinstance(target, Tensor) and site.identity not in may_be_plain):
                _like(state, path, target)  # raises
            elif isinstance(target, Tensor):
                _check_shape(path, saved, jax.eval_shape(site.role.unfold, target))
                swaps[site.identity] = saved
            elif site.identity in unconvertible:
                _check_shape(path, saved, jax.eval_shape(site.role.fold, target))
                unpacked[path] = site.role.unfold(saved).astype(target.dtype)
            else:
                _check_shape(path, saved, jax.eval_shape(site.role.fold, target))
                if (key := id(saved.data)) not in laid_out:
                    laid_out[key] = _for_this_platform(saved, site.role) if is_frozen(saved) else _trainable(saved)
                swaps[site.identity] = laid_out[key]
        return self.with_arrays(self.swapped(model, swaps), unpacked)

    def _survey(self, model: Any) -> tuple[Any, list[Site], list[Use]]:
        """The opened model, the weights of its layers, and every use of an array."""
        model, uses = self.opened(model)
        sites: list[Site] = []
        readers = self.readers()
        for path, owners, holder in self.holders(model):
            identity, role = self.identity(holder), self.role(owners[-1]) if owners else None
            if role is None or path[-1] != role.attribute:
                uses.append(Use(".".join(path), identity, "other"))
                continue
            site = Site(".".join(path), identity, self.value(holder), role)
            sites.append(site)
            if isinstance(site.weights, Tensor) and is_frozen(site.weights):
                uses.append(Use(site.path, identity, "other"))
                continue
            obstacle = role.obstacle or _misfit(site) or self._reader(readers, path, owners)
            uses.append(Use(".".join(path[:-1]), identity, role.kind, obstacle))
            uses += [Use(site.path, identity, "other")] if obstacle else []
        foldings: dict[int, Folding | None] = {}
        for site in sites:
            if foldings.setdefault(site.identity, folding := _effective(site.role.folding)) != folding:
                uses.append(Use(site.path, site.identity, "other"))
        return model, sites, uses

    def holders(
        self, node: Any, path: tuple[str, ...] = (), owners: tuple[Any, ...] = ()
    ) -> Iterator[tuple[tuple[str, ...], tuple[Any, ...], Any]]:
        """Each holder with its path and the node at each step of that. A shared one comes once for each path."""
        if self.is_holder(node):
            yield path, owners, node
        elif not any(node is owner for owner in owners):
            for name, child in self.children(node):
                yield from self.holders(child, (*path, name), (*owners, node))

    def _reader(self, readers: Readers, path: tuple[str, ...], owners: tuple[Any, ...]) -> str | None:
        """The obstacle, if a module above the layer reads the weights at `path`."""
        is_named = [not self.is_container(owner) for owner in owners]
        for depth in filter(is_named.__getitem__, range(len(owners) - 1)):
            attributes = [path[step] for step in range(depth, len(path) - 1) if is_named[step]]
            if method := readers.find(owners[depth], path[depth:-1], attributes, path[-1]):
                return f"{method} may read its weights, and would find them packed"
        return None


def _misfit(site: Site) -> str | None:
    weights, folding = site.weights, site.role.folding
    if weights.dtype.kind == "c":
        return "its weights are complex"
    if folding and not isinstance(weights, Tensor) and weights.shape[-len(folding.shape) :] != folding.shape:
        return f"the shape of its weights must end in {folding.shape}, got {weights.shape}"
    return None


def _effective(folding: Folding | None) -> Folding | None:
    """None for a folding that changes nothing."""
    return None if folding and (folding.batch, folding.rows, folding.columns) == ((), (0,), (1,)) else folding


def _like(state: Mapping[str, Any], path: str, target: Any) -> Any:
    return states.like(state[path], target, f"state[{path!r}]")


def _check_shape(path: str, saved: Any, needed: jax.ShapeDtypeStruct) -> None:
    if getattr(saved, "shape", None) != needed.shape:
        raise ValueError(
            f"state[{path!r}] must have shape {needed.shape}, as in the model, got {states.outline(saved)}"
        )


def _trainable(t: Tensor) -> Tensor:
    """Floats in their logical order, which is right for every optimizer, with a format that will show a cast."""
    t = t if t.layout.is_plain else states.apply(lambda t: pack(t, Layout.plain(t.ndim)), t)
    return Tensor(t.data, format=t.format.with_types(t.leaves))


def _for_this_platform(saved: Tensor, role: Role) -> Tensor:
    """The same codes in the layout that `convert` would pick here; not a copy, if they are in it."""
    lay_out = functools.partial(prepack, op=role.op)
    for _ in range(saved.ndim - role.rank):
        lay_out = jax.vmap(lay_out)  # type: ignore[assignment]
    return saved if jax.eval_shape(lay_out, saved).layout == saved.layout else lay_out(saved)
