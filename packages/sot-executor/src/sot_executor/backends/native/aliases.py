"""Tensors that share and overwrite storage, modelled with immutable values."""

from __future__ import annotations

from dataclasses import dataclass

from sot_executor.backends.native.rules.context import UnsupportedError, View, need
from sot_executor.graph import Node, Var
from sot_kernels import Value
from sot_kernels.ir import views


@dataclass(eq=False)
class Storage:
    """The memory of one dense tensor, `var`, and what it holds at this point of the graph."""

    var: Var
    contents: Value
    is_written: bool = False
    versions: int = 0  # the writes that autograd notices
    maybe_copied: bool = False  # so nobody knows whether some tensor would see a later write


@dataclass(frozen=True, eq=False)
class Alias:
    """A tensor: either the one that owns `storage`, or the `view` of `parent` that `node` took."""

    storage: Storage
    parent: Alias | None = None
    view: View | None = None
    node: Node | None = None
    is_dense: bool = True  # it covers the storage, in order

    def viewed(self, view: View, node: Node) -> Alias:
        if view.may_copy and not self.is_dense:
            self.storage.maybe_copied = True
        return Alias(self.storage, self, view, node, self.is_dense and view.keeps_order)

    def read(self, contents: Value | None = None) -> Value:
        """The tensor's elements, if its storage has these `contents` or else its present ones."""
        if self.parent and self.view:
            return self.view.read(self.parent.read(contents))
        return self.storage.contents if contents is None else contents

    def write(self, value: Value, versioned: bool = True) -> None:
        """Either succeeds, or raises and changes nothing."""
        need(not self.storage.maybe_copied, "it writes to memory that a `reshape` may or may not have copied")
        contents, alias = value, self
        while alias.parent and alias.view:
            if alias.view.write is None:
                raise UnsupportedError("it writes through a view that the compiler can only read")
            contents, alias = alias.view.write(alias.parent.read(), contents), alias.parent
        # Writing a whole view back would copy it, though only a window has changed, as in a key-value cache.
        patched = views.update_behind(value, self.read(), self.storage.contents)
        self.storage.contents, self.storage.is_written = contents if patched is None else patched, True
        self.storage.versions += versioned

    def lineage(self) -> list[Node]:
        """The nodes that lead from the owner to this tensor."""
        return [*self.parent.lineage(), self.node] if self.parent and self.node else []
