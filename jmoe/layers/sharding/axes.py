"""A mesh, and which of its axes split the tokens, the experts and an expert's width."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jmoe import _checks
from jmoe.backends.protocol import Target
from jmoe.backends.targets import target_of

ROLES = ("data", "expert", "tensor", "fsdp")

Names = tuple[str, ...]
AxisMapping = Mapping[str, str | Sequence[str] | None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshAxes:
    """The axes of `mesh` that play each role. Axes of size 1 are left out."""

    mesh: Mesh
    data: Names
    expert: Names
    tensor: Names
    fsdp: Names

    def size(self, names: Names) -> int:
        return math.prod(self.mesh.shape[name] for name in names)

    def describe(self, names: Names) -> str:
        sizes = " x ".join(str(self.mesh.shape[name]) for name in names)
        return f"mesh axis {' x '.join(map(repr, names))} has size {sizes}"

    @property
    def target(self) -> Target:
        """The kind of the mesh's devices, which need not be attached."""
        return target_of(self.mesh.devices.flat[0])

    @property
    def roles(self) -> AxisMapping:
        """The argument `mesh_axes` that stands for these axes."""
        return {role: getattr(self, role) for role in ROLES}

    @property
    def tokens(self) -> Names:
        """The axes that split the tokens."""
        return self.data + self.fsdp + self.expert

    @property
    def holders(self) -> Names:
        """The axes that split the stored experts. A call gathers them along `fsdp`."""
        return self.expert + self.fsdp

    @property
    def explicit(self) -> Names:
        """The axes whose shardings are part of an array's type."""
        kinds = zip(self.mesh.axis_names, self.mesh.axis_types, strict=True)
        return tuple(name for name, kind in kinds if kind == AxisType.Explicit)

    def sharding(self, *split: Names) -> NamedSharding:
        """For an array whose first axes are split over these mesh axes."""
        return NamedSharding(self.mesh, PartitionSpec(*(names or None for names in split)))

    def typed(self, *split: Names) -> NamedSharding:
        """As `sharding`, but only what an array's type shows of it."""
        return self.sharding(*(tuple(n for n in names if n in self.explicit) for names in split))

    def place(self, array: Any, *split: Names) -> Any:
        """An array, traced or abstract too, on the mesh. Every process must hold the same one."""
        sharding = self.sharding(*split)
        if isinstance(array, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
        if isinstance(array, jax.core.Tracer):
            if self.explicit:
                return jax.sharding.reshard(array, self.typed(*split))
            return jax.lax.with_sharding_constraint(array, sharding)
        if sharding.is_fully_addressable or not getattr(array, "is_fully_addressable", True):
            return jax.device_put(array, sharding)
        # Across processes, `device_put` would gather every process's copy in order to compare them.
        host = jax.device_get(array)
        return jax.make_array_from_callback(host.shape, sharding, lambda part: host[part])

    def check_interpreter(self, target: Target, interpret: bool) -> None:
        if interpret and target.platform == "cuda" and self.mesh.size > 1:
            # It trips over the barriers of the other devices, which share its state.
            raise ValueError(
                f"{self.describe(tuple(self.mesh.axis_names))}, but JAX's interpreter for GPU "
                "kernels works on one device only; interpret a layer that has no mesh"
            )

    def in_any_process(self, flag: bool) -> bool:
        """Whether any process of the mesh has a true `flag`. All of them must ask."""
        names = tuple(self.mesh.axis_names)
        sharding = self.sharding(names)
        if sharding.is_fully_addressable:
            return flag
        own = np.full(1, flag, np.int32)
        flags = jax.make_array_from_callback((self.mesh.size,), sharding, lambda _: own)
        most = self.on_each(lambda one: jax.lax.pmax(one, names), sharding, self.sharding())
        return bool(np.asarray(most(flags))[0])

    def on_each(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
        """`function`, run by each device on its own part. `inputs` and `outputs` are shardings."""
        in_specs, out_specs = jax.tree.map(lambda sharding: sharding.spec, (inputs, outputs))
        each = jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

        def moved(sharding: NamedSharding, tree: object) -> object:
            split = [(names,) if isinstance(names, str) else names or () for names in sharding.spec]
            is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
            return jax.sharding.reshard(tree, self.typed(*split)) if is_traced else tree

        # On explicit axes, `shard_map` refuses inputs that an initializer has split otherwise.
        return (lambda *args: each(*jax.tree.map(moved, inputs, args))) if self.explicit else each


def mesh_axes_of(mesh: Mesh | None, mapping: AxisMapping | None) -> MeshAxes | None:
    """Checks the arguments `mesh` and `mesh_axes`."""
    if mesh is None:
        if mapping is not None:
            raise ValueError(f"mesh_axes is {mapping!r}, but mesh is None; give both or neither")
        return None
    _checks.check_type("mesh", mesh, Mesh, None)
    _checks.check_type("mesh_axes", mapping, Mapping, None)
    given = {role: _names(role, names, mesh) for role, names in (mapping or {}).items()}
    named = [name for names in given.values() for name in names]
    free = [role for role in ROLES if role in mesh.shape and role not in (*given, *named)]
    roles = {role: given.get(role, (role,) * (role in free)) for role in ROLES}
    for name, size in mesh.shape.items():
        axis = f"mesh axis {name!r} has size {size}"
        if named.count(name) > 1:
            raise ValueError(f"{axis} and appears twice in mesh_axes; it can play one role only")
        if size > 1 and name not in (*named, *free):
            raise ValueError(
                f"{axis} and no role, so its devices would repeat each other's work. Give it one "
                f"of {', '.join(ROLES)}, as in mesh_axes={{'expert': {name!r}}}"
            )
    return MeshAxes(
        mesh=mesh,
        **{role: tuple(n for n in names if mesh.shape[n] > 1) for role, names in roles.items()},
    )


def _names(role: str, names: str | Sequence[str] | None, mesh: Mesh) -> Names:
    if role not in ROLES:
        raise ValueError(f"mesh_axes has the key {role!r}; its keys should be among {list(ROLES)}")
    _checks.check_type(f"mesh_axes[{role!r}]", names, str, tuple, list, None)
    names = (names,) if isinstance(names, str) else tuple(names or ())
    for name in names:
        if name not in mesh.shape:
            raise ValueError(
                f"mesh_axes[{role!r}] names the axis {name!r}; the mesh has {dict(mesh.shape)}"
            )
    return names
